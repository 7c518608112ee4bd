"""A Google Cloud Storage emulator on loopback, and an environment in which nothing else is reachable."""

import os
import socket
import subprocess
import sys
import time
import uuid

import pytest

BUCKET = "test-bucket"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def emulator_environment(port, empty_folder):
    """Sends gcsfs, TensorStore and every credential look-up to the port, and hides the user's credentials."""
    address = f"127.0.0.1:{port}"
    return {
        "STORAGE_EMULATOR_HOST": f"http://{address}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{address}",
        "GCE_METADATA_HOST": address,
        "GCE_METADATA_ROOT": address,
        "GCE_METADATA_IP": address,
        "NO_GCE_CHECK": "true",
        "EPATH_USE_TF": "0",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "FSSPEC_GS_TOKEN": "anon",
        "FSSPEC_GCS_TOKEN": "anon",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "TENSORSTORE_GCS_HTTP_VERSION": "v1",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "x",
        "CLOUDSDK_CONFIG": str(empty_folder),
    }


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    """Starts the emulator, and points this process and its children at it for the rest of the run."""
    port = free_port()
    folder = tmp_path_factory.mktemp("emulator")
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host=127.0.0.1", f"--port={port}"]
    server = subprocess.Popen([*command, "--in-memory", f"--default-bucket={BUCKET}", "-q"], cwd=folder)
    os.environ.pop("GOOGLE_APPLICATION_CREDENTIALS", None)
    os.environ.update(emulator_environment(port, folder))
    try:
        for _ in range(300):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield port
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def bucket(emulator):
    """An empty gs:// folder."""
    return f"gs://{BUCKET}/{uuid.uuid4().hex[:8]}"
