"""What only s3:// has: AWS's settings, the messages for wrong ones, and files that travel in parts."""

import os
import socket
import threading

import pytest

from MaxText import checkpointing
from MaxText.runtime.storage import locate, s3
from tests.support.bucket import BUCKET, KEYS, READER_KEYS
from tests.support.proxy import Proxy, Reply, serving
from tests.support.states import assert_same, manager, noise, restore, save

pytestmark = pytest.mark.slow
STATE = {"w": noise((100,))}


@pytest.fixture
def settings(s3_server, monkeypatch):
    """Changes AWS's variables for one test. None removes one."""

    def change(**variables):
        for name, value in variables.items():
            monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, str(value))
        s3.forget_clients()

    yield change
    s3.forget_clients()


@pytest.fixture
def proxy(s3_server, settings):
    with serving(Proxy(s3_server)) as proxy:
        settings(AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy.server_port}")
        yield proxy


def assert_refused(folder, reason):
    """To a run, and to a reader."""
    for use in (manager, checkpointing.load):
        with pytest.raises(checkpointing.UsageError, match=reason):
            use(folder)


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "does not accept the credentials.*SignatureDoesNotMatch"),
        ({"AWS_ACCESS_KEY_ID": "nobody"}, "does not accept the credentials.*InvalidAccessKeyId"),
        (dict.fromkeys(KEYS), "there are no AWS credentials"),
        ({"AWS_PROFILE": "absent"}, r"AWS settings cannot be used.*\(absent\)"),
    ],
)
def test_wrong_credentials_are_named(s3_bucket, settings, variables, reason):
    settings(**variables)
    assert_refused(s3_bucket, reason)


def test_a_password_in_the_servers_address_goes_no_further(s3_bucket, settings):
    settings(AWS_ENDPOINT_URL=os.environ["AWS_ENDPOINT_URL"].replace("//", "//me:canary@"))
    place = s3.parse(s3_bucket)
    (place / "file").write_bytes(b"a")
    assert (place / "file").read_bytes() == b"a"
    assert "canary" not in str(place.kvstore_spec())


def test_a_missing_bucket_is_named_and_not_created(s3_server):
    assert_refused("s3://absent/run", "There is no bucket 'absent' at http://127.0.0.1")


def test_keys_that_only_read_can_restore_but_start_no_run(s3_bucket, settings):
    save(s3_bucket, STATE)
    settings(**READER_KEYS)
    assert_same(restore(s3_bucket, STATE, read_only=True).state, STATE)
    with pytest.raises(checkpointing.UsageError, match="give no access to s3://"):
        manager(s3_bucket)


def test_a_wrong_region_is_named_with_the_right_one(s3_bucket, proxy):
    error = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>"
    proxy.answer = lambda request: Reply(400, b"" if request.method == "HEAD" else error)
    assert_refused(s3_bucket, "not in the region us-east-1.*Set AWS_REGION to eu-west-1")


def test_a_server_that_sends_us_on_to_another_region_costs_a_warning(s3_bucket, proxy, caplog):
    def answer(request):
        reply = request.forward()
        return reply._replace(headers=(*reply.headers, ("x-amz-bucket-region", "eu-west-1")))

    proxy.answer = answer
    manager(s3_bucket).close()
    assert "is in the region eu-west-1, not in us-east-1" in caplog.text


@pytest.mark.parametrize("status", [200, 501])
def test_a_server_that_ignores_or_lacks_create_only_writes_is_refused(s3_bucket, proxy, status):
    proxy.answer = lambda request: Reply(status) if "If-None-Match" in request.headers else request.forward()
    with pytest.raises(checkpointing.UsageError, match="ignores create-only writes"):
        manager(s3_bucket)
    assert locate(s3_bucket).files() == {}


def test_an_endpoint_that_never_answers_is_named(settings, monkeypatch):
    monkeypatch.setattr(s3, "_has_answered", threading.Event())
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        settings(AWS_ENDPOINT_URL=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(checkpointing.StorageError, match="Check AWS_ENDPOINT_URL"):
            manager(f"s3://{BUCKET}/run")


def test_a_profile_in_awss_files_gives_the_endpoint_and_the_keys(s3_bucket, s3_server, settings, tmp_path):
    config, keys = tmp_path / "config", tmp_path / "credentials"
    config.write_text(f"[profile lab]\nregion = us-east-1\nendpoint_url = http://127.0.0.1:{s3_server}\n")
    keys.write_text("[lab]\n" + "".join(f"{name.lower()} = {value}\n" for name, value in KEYS.items()))
    settings(
        **dict.fromkeys([*KEYS, "AWS_ENDPOINT_URL", "AWS_REGION"]),
        AWS_PROFILE="lab",
        AWS_CONFIG_FILE=config,
        AWS_SHARED_CREDENTIALS_FILE=keys,
    )
    address = locate(s3_bucket).kvstore_spec  # for TensorStore
    assert s3._client().meta.endpoint_url == f"http://127.0.0.1:{s3_server}"  # before any request is sent
    save(s3_bucket, STATE)
    assert address()["endpoint"] == f"http://127.0.0.1:{s3_server}/{BUCKET}"


def test_a_large_file_is_uploaded_and_copied_in_parts(s3_bucket, monkeypatch):
    for limit in ("_PART_BYTES", "_MOST_COPY_BYTES"):
        monkeypatch.setattr(s3, limit, 5 * 2**20)
    root, data = locate(s3_bucket), noise((11 * 2**20,), "uint8")
    (root / "file").create([data[:100], data[100:]])
    (root / "file").copy_to(root / "copy")
    assert (root / "copy").read_bytes() == data.tobytes()
    assert [(root / name).version()[1][-3:] for name in ("file", "copy")] == ['-3"'] * 2
    with pytest.raises(FileExistsError):
        (root / "file").create([data[::-1].copy()])
