"""The manifest for GKE. To check it against JobSet's schema, which is in JobSet's own repository:

JOBSET_CRD=config/components/crd/bases/jobset.x-k8s.io_jobsets.yaml pytest -m optional -k jobset
"""

import os
import pathlib
import signal

import pytest
import yaml

from MaxText.runtime.errors import EXIT_PREEMPTED, EXIT_USAGE
from tests.support.checkout import copy_checkout
from tests.support.processes import REPOSITORY, Job

MANIFEST = yaml.safe_load((REPOSITORY / "end_to_end/tpu/jobset.yaml").read_text())
JOB = MANIFEST["spec"]["replicatedJobs"][0]["template"]["spec"]
(CONTAINER,) = JOB["template"]["spec"]["containers"]
TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}


def test_only_status_2_ends_the_jobset_for_good():
    (rule,) = JOB["podFailurePolicy"]["rules"]
    assert rule["onExitCodes"] == {
        "containerName": CONTAINER["name"],
        "operator": "In",
        "values": [EXIT_USAGE],
    }
    (rule,) = MANIFEST["spec"]["failurePolicy"]["rules"]
    assert (rule["action"], rule["onJobFailureReasons"]) == ("FailJobSet", ["PodFailurePolicy"])


def test_the_pods_act_as_a_service_account_of_their_own():
    pod = JOB["template"]["spec"]
    assert "hostNetwork" not in pod  # which bypasses Workload Identity
    assert f"create serviceaccount {pod['serviceAccountName']}\n" in (REPOSITORY / "docs/tpu.md").read_text()


@pytest.mark.slow
def test_the_containers_command_starts_the_trainer_and_passes_an_eviction_on(tmp_path):
    trainer = """
        from . import pyconfig
        print("saving to", pyconfig.initialize(sys.argv[1:]).checkpoint_dir)
        wait_for_file("never")
    """
    image, (python, *command) = copy_checkout(tmp_path / "app", trainer), CONTAINER["command"]
    assert python == "python3"
    with Job(
        [*command, *(x.replace("gs://my-bucket/runs", str(tmp_path)) for x in CONTAINER["args"])], cwd=image
    ) as pod:
        pod.wait_for(f"saving to {tmp_path}/demo/checkpoints")
        pod.signal(0, signal.SIGTERM)
        assert pod.wait()[0].returncode == EXIT_PREEMPTED


def violations(value, schema, path=""):
    """As kubectl's strict validation, which also refuses the fields that a schema does not name."""
    if not any(type(value) is TYPES[option["type"]] for option in schema.get("anyOf", [schema])):
        yield f"{path} has the wrong type"
    elif value not in schema.get("enum", [value]):
        yield f"{path} is not one of {schema['enum']}"
    elif isinstance(value, list):
        for item in value:
            yield from violations(item, schema["items"], f"{path}[]")
    elif isinstance(value, dict) and path != ".metadata":  # which Kubernetes itself describes
        yield from (f"{path}.{key} is missing" for key in schema.get("required", []) if key not in value)
        for key, item in value.items():
            inner = schema.get("properties", {}).get(key) or schema.get("additionalProperties")
            yield from violations(item, inner, f"{path}.{key}") if inner else [f"{path}.{key} is unknown"]


@pytest.mark.optional
@pytest.mark.skipif("JOBSET_CRD" not in os.environ, reason="needs JobSet's schema")
def test_the_manifest_fits_jobsets_schema():
    definition = yaml.safe_load(pathlib.Path(os.environ["JOBSET_CRD"]).read_text())["spec"]
    schemas = {
        f"{definition['group']}/{x['name']}": x["schema"]["openAPIV3Schema"] for x in definition["versions"]
    }
    schema = schemas[MANIFEST["apiVersion"]]
    assert list(violations(MANIFEST, schema)) == []
    mistyped = yaml.safe_load(yaml.safe_dump(MANIFEST).replace("backoffLimit", "backOffLimit"))
    assert len(list(violations(mistyped, schema))) == 1
