"""What only s3:// has: AWS's settings, the messages for wrong ones, and files that travel in parts."""

import multiprocessing
import os
import socket
import ssl
import subprocess

import pytest

from MaxText import checkpointing
from MaxText.runtime.storage import locate, s3
from MaxText.runtime.storage.s3 import client
from tests.support.bucket import BUCKET, KEYS, READER_KEYS
from tests.support.proxy import Proxy, Reply, client_process, serving
from tests.support.states import assert_same, manager, noise, restore, save

pytestmark = pytest.mark.slow
STATE = {"w": noise((100,))}


@pytest.fixture
def settings(s3_server, monkeypatch):
    """Changes AWS's variables for one test. None removes one."""

    def change(**variables):
        for name, value in variables.items():
            monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, str(value))
        client.forget_clients()

    yield change
    client.forget_clients()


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
        ({"AWS_CA_BUNDLE": "absent.pem"}, "AWS_CA_BUNDLE names absent.pem"),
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
    assert_refused("s3://absent/run", "There is no bucket 'absent' at https://127.0.0.1")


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
    reply = Reply(status, headers=[("ETag", "e")])
    proxy.answer = lambda request: reply if "if-none-match" in str(request).lower() else request.forward()
    with pytest.raises(checkpointing.UsageError, match="ignores create-only writes"):
        manager(s3_bucket)
    assert locate(s3_bucket).files() == {}


def test_an_endpoint_that_never_answers_is_named(settings):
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
    assert client.settings().endpoint == f"http://127.0.0.1:{s3_server}"  # before any request is sent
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
    assert "ContentEncoding" not in (root / "file")._head()


def error(status, code):
    return Reply(status, f"<Error><Code>{code}</Code></Error>".encode())


@pytest.mark.parametrize("late", [None, error(404, "NoSuchUpload"), error(412, "PreconditionFailed")])
def test_a_lost_reply_to_a_completed_upload_is_no_failure(s3_bucket, proxy, monkeypatch, late):
    def answer(request):
        if request.method != "POST" or not request.names("uploadId"):
            return request.forward()
        tries.append(request)
        return (request.forward() and None) if len(tries) == 1 else late or request.forward()

    monkeypatch.setattr(s3, "_PART_BYTES", 5 * 2**20)
    proxy.answer, tries, data = answer, [], bytes(5 * 2**20 + 1)
    (file := locate(s3_bucket) / "file").create([data])
    assert (len(tries), file.read_bytes()) == (2, data)
    if late:  # Now no upload completes, and the file of that size is another's.
        with pytest.raises(OSError, match=r"aborted|PreconditionFailed"):
            file.create([data])


@pytest.mark.parametrize(
    "trouble",
    [
        (403, "RequestTimeTooSkewed"),
        (400, "IncompleteBody"),
        (409, "OperationAborted"),
        (400, "RequestTimeout"),
    ],
)
def test_a_passing_error_is_retried_in_every_kind_of_request(s3_bucket, proxy, monkeypatch, trouble):
    def answer(request):
        seen.append(request.method)
        return error(*trouble) if len(seen) % 2 else request.forward()

    monkeypatch.setattr(client, "_RETRY_SECONDS", (0,))
    proxy.answer, seen, file = answer, [], locate(s3_bucket) / "file"
    file.create([b"abc"])
    assert (file.read_range(1, 5), file.parent.files()) == (b"bc", {"file": 3})
    file.remove_file()
    assert seen == ["PUT"] * 2 + ["GET"] * 4 + ["DELETE"] * 2


@pytest.mark.parametrize("use", ["read_bytes", "size", "files"])
def test_keys_that_expire_are_read_again(s3_bucket, proxy, settings, tmp_path, monkeypatch, use):
    def store(keys):
        (tmp_path / "keys").write_text("[default]\n" + "".join(f"{k.lower()}={x}\n" for k, x in keys.items()))

    def answer(request):
        if not any(f"={key}/" in str(request.headers) for key in expired):
            return request.forward()
        return Reply(400) if request.method == "HEAD" else error(400, "ExpiredToken")

    store(KEYS)
    settings(**dict.fromkeys(KEYS), AWS_SHARED_CREDENTIALS_FILE=tmp_path / "keys")
    monkeypatch.setattr(client, "_RETRY_SECONDS", (0, 0))
    (file := locate(s3_bucket) / "file").create([b"abc"])
    proxy.answer, expired = answer, ["tester"]
    store(READER_KEYS)
    assert getattr(file, use)() == {"read_bytes": b"abc", "size": 3, "files": {}}[use]

    expired.append("reader")  # A restart may bring new keys, unless these are the first that it tries.
    with pytest.raises(BlockingIOError, match="ExpiredToken"):
        getattr(file, use)()
    client.forget_clients()
    with pytest.raises(checkpointing.UsageError, match="ExpiredToken"):
        getattr(file, use)()


def test_objects_follow_a_bucket_to_its_region(s3_bucket, proxy):
    def answer(request):
        reply = (
            request.forward() if "/eu-west-1/" in str(request.headers) else error(301, "PermanentRedirect")
        )
        return reply._replace(headers=(*reply.headers, ("x-amz-bucket-region", "eu-west-1")))

    proxy.answer = answer
    (file := locate(s3_bucket) / "file").create([b"abc"])
    assert file.read_bytes() == b"abc"


@pytest.mark.parametrize(
    ("bucket", "address"),
    [("runs", "https://runs.s3.eu-west-1.amazonaws.com"), ("a.b", "https://s3.eu-west-1.amazonaws.com/a.b")],
)
def test_amazons_address_is_the_regional_one(settings, bucket, address):
    settings(AWS_ENDPOINT_URL=None, AWS_REGION="eu-west-1")
    assert client.settings().address(bucket) == address  # which sends nothing


def test_a_server_that_wants_the_bucket_in_its_name_gets_it(s3_bucket, proxy, settings, tmp_path):
    def answer(request):
        is_virtual = request.url.startswith(f"http://{BUCKET}.localhost:")
        return request.forward() if is_virtual else error(400, "PathStyleRequestNotAllowed")

    proxy.answer, port = answer, proxy.server_port  # As an HTTP proxy, it spares us a name server.
    no_exceptions = {name: None for name in os.environ if name.lower() == "no_proxy"}
    through_proxy = dict.fromkeys(["http_proxy", "HTTP_PROXY"], f"http://127.0.0.1:{port}")
    settings(AWS_ENDPOINT_URL=f"http://localhost:{port}", **through_proxy, **no_exceptions)
    assert_refused(s3_bucket, "s3.addressing_style virtual")
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    settings(AWS_CONFIG_FILE=tmp_path / "config")
    save(s3_bucket, STATE)
    assert_same(restore(s3_bucket, STATE).state, STATE)


def test_an_unknown_ca_and_s3_express_are_refused_by_name(s3_bucket, settings):
    settings(AWS_CA_BUNDLE=None)
    assert_refused(s3_bucket, "is not trusted. For a private CA, set AWS_CA_BUNDLE")
    with pytest.raises(checkpointing.UsageError, match="is not trusted"):
        (locate(s3_bucket) / "file").read_bytes()
    assert_refused("s3://runs--usw2-az1--x-s3/run", "S3 Express")


def test_a_file_that_is_replaced_while_it_is_open_is_not_read_on(s3_bucket):
    (file := locate(s3_bucket) / "file").write_bytes(b"first")
    with file.open() as stream:
        file.write_bytes(b"other")
        with pytest.raises(OSError, match="was replaced while it was being read"):
            stream.read()
    assert (file.read_bytes(2), file.read_range(9, 1)) == (b"oth", b"")


def write_in_a_forked_child(folder):
    (file := locate(folder) / "file").write_bytes(b"a")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(file.append, [b"b"]).get(60)
    return file.read_bytes()


def test_a_forked_child_does_not_hang(s3_bucket):
    with client_process(dict(os.environ)) as process:
        assert process.submit(write_in_a_forked_child, s3_bucket).result() == b"ab"


def test_a_server_with_its_cas_own_certificate_works(s3_bucket, s3_server, settings, tmp_path, caplog):
    """As `openssl req -x509` makes one."""
    new = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{new} -keyout key -out ca".split(), cwd=tmp_path, check=True, capture_output=True)
    context, proxy = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Proxy(s3_server)
    context.load_cert_chain(tmp_path / "ca", tmp_path / "key")
    proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
    settings(AWS_ENDPOINT_URL=f"https://127.0.0.1:{proxy.server_port}", AWS_CA_BUNDLE=tmp_path / "ca")
    with serving(proxy):
        (file := locate(s3_bucket) / "file").create([b"abc"])
        assert (file.read_range(1, 1), file._head().get("ContentEncoding")) == (b"b", None)
    assert caplog.text.count("botocore is slower") == 1


def test_obstore_moves_the_bytes_of_a_step(s3_bucket, proxy):
    def answer(request):
        if request.method in ("GET", "PUT") and "?" not in request.url:
            agents.add("object_store" in str(request.headers))
        return request.forward()

    proxy.answer, agents = answer, set()
    save(s3_bucket, STATE)
    assert_same(restore(s3_bucket, STATE).state, STATE)
    assert agents == {True}


def read_with_tensorstore_and_orbax(folder, download):
    """TensorStore reads its CA only once, so this needs a process of its own."""
    import orbax.checkpoint as ocp
    import tensorstore

    os.environ.pop("TENSORSTORE_CA_BUNDLE", None)
    store = tensorstore.KvStore.open(locate(folder).kvstore_spec()).result()
    for key in store.list().result():
        (locate(download) / key.decode()).write_bytes(store[key])
    return ocp.StandardCheckpointer().restore(download / "items", STATE)


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_stock_orbax_reads_what_went_up_over_tls(s3_bucket, tmp_path, use_ocdbt):
    assert os.environ["AWS_ENDPOINT_URL"].startswith("https:")
    save(s3_bucket, STATE, checkpoint_storage_use_ocdbt=use_ocdbt)
    with client_process(dict(os.environ)) as process:
        assert_same(
            process.submit(read_with_tensorstore_and_orbax, f"{s3_bucket}/0", tmp_path).result(), STATE
        )
