"""Buckets on loopback, and an environment in which no other is reachable.

gs:// is served by an emulator, and s3:// by SeaweedFS, a real server that `make test` installs.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid

import pytest

from MaxText.runtime.storage.s3 import client as s3_client

BUCKET = "test-bucket"
KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
READER_KEYS = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "no-secret-either"}


def pytest_configure():
    hide_aws_settings()


def hide_aws_settings():
    """Without credentials, an s3:// path is refused before any request is sent."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    files = ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG")
    os.environ.update(dict.fromkeys(files, os.devnull), AWS_EC2_METADATA_DISABLED="true")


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
def seaweedfs_folder(tmp_path_factory):
    """TensorStore takes the path of its CA at its first request, which may be one to the emulator."""
    folder = tmp_path_factory.mktemp("seaweedfs")
    os.environ["TENSORSTORE_CA_BUNDLE"] = str(folder / "ca.pem")
    return folder


@pytest.fixture(scope="session")
def emulator(tmp_path_factory, seaweedfs_folder):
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


def s3_environment(port):
    return {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_REGION": "us-east-1", **KEYS}


@contextlib.contextmanager
def seaweedfs(program, folder):
    """Yields the port of an S3 server that has BUCKET. `tls_environment` leads to it over TLS."""
    identities = [
        {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
        for (key, secret), actions in (
            (KEYS.values(), ["Admin", "Read", "List", "Write"]),
            (READER_KEYS.values(), ["Read", "List"]),
        )
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    with contextlib.ExitStack() as held:  # all at once, so that they differ
        ports = {
            f"{part}.port{kind}": held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc", ".https")[: 3 if part == "s3" else 2]
        }
    _make_certificate(folder)
    (folder / "tls_port").write_text(str(ports["s3.port.https"]))
    flags = ports | {
        "ip": "127.0.0.1",
        "dir": ".",
        "master.telemetry": "false",
        "master.electionTimeout": "500ms",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 32,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
        "s3.config": "s3.json",
        "s3.cert.file": "server.pem",
        "s3.key.file": "server.key",
        "s3.domainName": "localhost",
    }
    command = [program, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    with open(folder / "log", "wb") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        _make_bucket(ports["s3.port"], server, folder / "log")
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()


def tls_environment(folder):
    """For the server that `seaweedfs` runs in this folder."""
    address = f"https://127.0.0.1:{(folder / 'tls_port').read_text()}"
    return {"AWS_ENDPOINT_URL": address, "AWS_CA_BUNDLE": str(folder / "ca.pem")}


def _make_certificate(folder):
    """Signed by a private CA."""
    new = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for options in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key -addext "
        "basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1",
    ):
        subprocess.run(f"{new} {options}".split(), cwd=folder, check=True, capture_output=True)


def _make_bucket(port, server, log):
    import botocore.config
    import botocore.exceptions
    import botocore.session

    client = botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=f"http://127.0.0.1:{port}",
        config=botocore.config.Config(retries={"total_max_attempts": 1}),
        **{name.lower(): value for name, value in KEYS.items()},
    )
    deadline = time.monotonic() + 180
    not_yet = (botocore.exceptions.BotoCoreError, client.exceptions.ClientError)
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(*not_yet):
            client.create_bucket(Bucket=BUCKET)
        with contextlib.suppress(*not_yet):
            for _ in range(2):  # a young server takes 15 s over its second file
                client.put_object(Bucket=BUCKET, Key="ready", Body=b"yes")
            return
        time.sleep(0.2)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@pytest.fixture(scope="session")
def s3_server(seaweedfs_folder):
    """Starts SeaweedFS, and points this process and its children at it, over TLS, for the rest of the run.

    Yields its port for plain HTTP, which a proxy can use.
    """
    program = shutil.which("weed", path=f"{sys.prefix}/seaweedfs/bin") or shutil.which("weed")
    if not program:
        give_up = pytest.fail if os.environ.get("REQUIRE_SEAWEEDFS") else pytest.skip
        give_up("s3:// is tested against SeaweedFS, which `make seaweedfs` installs with micromamba")
    with seaweedfs(program, seaweedfs_folder) as port:
        os.environ.update(s3_environment(port) | tls_environment(seaweedfs_folder))
        s3_client.forget_clients()
        yield port


@pytest.fixture
def s3_bucket(s3_server):
    """An empty s3:// folder."""
    return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}"


@pytest.fixture(params=[pytest.param(scheme, marks=pytest.mark.slow) for scheme in ("gs", "s3")])
def any_bucket(request):
    """An empty folder, once for each scheme."""
    return request.getfixturevalue({"gs": "bucket", "s3": "s3_bucket"}[request.param])
