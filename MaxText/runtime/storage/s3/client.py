"""Requests to S3: the settings and keys for them, and which failures are worth another try.

botocore finds the settings as the AWS command line does. obstore gets them from there, and sends and fetches
objects without Python's lock. botocore makes the other requests, several of which obstore lacks. It also
stands in where obstore cannot work: in a forked child, and with a certificate that only OpenSSL accepts.
"""

import errno
import functools
import os
import pathlib
import random
import re
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ...concurrency import threads
from ...errors import UsageError
from ...log import logger
from ...redaction import redact
from ..bucket import BucketLocation
from ..location import SetUpError

T = TypeVar("T")

_RETRY_SECONDS = (0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30, 30, 30)
_FIRST_CONTACT_RETRIES = 3  # a server that has never answered is more likely mistyped than down
_SILENCE_SECONDS = 120  # which for obstore includes the time to send
_SLOW_UPLOAD_SECONDS = 3600  # for a large upload that has failed, and may only have needed more time
_TRANSIENT = "RequestTime|Conflict|Aborted|BadDigest|IncompleteBody|SHA256Mismatch|InternalError|SlowDown"
_WRONG_REGION = "301|PermanentRedirect|AuthorizationHeaderMalformed|IllegalLocationConstraint"
_WRONG_KEYS = "InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|InvalidToken|TokenRefreshRequired"

_has_answered, _has_worked, _lock = threading.Event(), threading.Event(), threading.Lock()
regions: dict[str, str] = {}
"""Of the buckets whose server has named one."""


class Settings:
    """One reading of AWS's variables and files, with a botocore `client` for them."""

    def __init__(self, region: str | None) -> None:
        try:
            import botocore.config
            import botocore.exceptions
            import botocore.session
            import obstore  # noqa: F401
        except ImportError as error:
            raise UsageError(f"s3:// needs {error.name}: install this package with its [s3] extra.") from None
        config = botocore.config.Config(
            signature_version="s3v4",
            max_pool_connections=256,
            retries={"total_max_attempts": 1},
            connect_timeout=10,
            # Or it sends a part as aws-chunked, a header that some servers store and TensorStore cannot read.
            request_checksum_calculation="when_required",
        )
        try:
            self._session = botocore.session.Session()
            region = region or os.environ.get("AWS_REGION") or None  # botocore reads only AWS_DEFAULT_REGION
            create = functools.partial(self._session.create_client, "s3", region, config=config)
            self.client = create()
            # botocore does not send a password in the address, but the clients quote it in their errors.
            self.endpoint: str = re.sub(r"//.*@", "//", self.client.meta.endpoint_url)
            if self.endpoint != self.client.meta.endpoint_url:
                self.client = create(endpoint_url=self.endpoint)
        except (botocore.exceptions.BotoCoreError, ValueError) as error:
            raise SetUpError(f"The AWS settings cannot be used for s3://. {error}") from None
        self.region: str = self.client.meta.region_name
        self.ca_bundle = self._session.get_config_variable("ca_bundle") or os.getenv("REQUESTS_CA_BUNDLE")
        if self.ca_bundle and not os.path.exists(self.ca_bundle):
            raise SetUpError(f"AWS_CA_BUNDLE names {self.ca_bundle}, which does not exist.")
        self.is_native = _first_process() == os.getpid() and not os.path.isdir(self.ca_bundle or "")
        self.is_outdated = False
        self._store = functools.lru_cache(32)(self._new_store)

    def address(self, bucket: str) -> str:
        """A signed link shows whether the bucket belongs in the host's name, but has no regional host."""
        link = self.client.generate_presigned_url("head_bucket", {"Bucket": bucket}).partition("?")[0]
        root, is_path = self.endpoint.rstrip("/"), link.rstrip("/").endswith(f"/{bucket}")
        return f"{root}/{bucket}" if is_path else root.replace("//", f"//{bucket}.", 1)

    def store(self, bucket: str, seconds: int) -> Any:
        """obstore's client, with the keys of this moment: botocore renews those of a role."""
        credentials = self._session.get_credentials()
        keys = credentials and credentials.get_frozen_credentials()
        with _lock:
            return self._store(bucket, seconds, keys)

    def _new_store(self, bucket: str, seconds: int, keys: Any) -> Any:
        from obstore.store import S3Store

        address = self.address(bucket)  # which raises if there are no keys
        config: Any = {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key}
        config |= {"session_token": keys.token} if keys.token else {}
        config |= {"endpoint": address, "aws_endpoint_url_s3": address, "virtual_hosted_style_request": True}
        config |= {"region": self.region, "unsigned_payload": address.startswith("https:")}
        if self._session.get_config_variable("request_checksum_calculation") == "when_supported":
            config["checksum_algorithm"] = "crc64nvme"
        options: Any = {"allow_http": True, "read_timeout": f"{seconds}s", "timeout": "1d"}
        if self.ca_bundle and address.startswith("https:"):
            options["root_certificate"] = pathlib.Path(self.ca_bundle).read_bytes()
        return S3Store(bucket, config=config, client_options=options, retry_config={"max_retries": 0})


_read_settings = functools.cache(Settings)
_first_process = functools.cache(os.getpid)  # A forked child lacks obstore's threads.


def settings(bucket: str = "") -> Settings:
    """For the bucket's region, if that is known."""
    with _lock:  # or each thread of the first read would make its own
        chosen, region = _read_settings(None), regions.get(bucket)
        return chosen if region in (None, chosen.region) else _read_settings(region)


def forget_clients() -> None:
    """The next request is like a new process's first, and shares no connection with a parent process."""
    global _lock, _has_answered, _has_worked
    _has_answered, _has_worked, _lock = threading.Event(), threading.Event(), threading.Lock()
    _read_settings.cache_clear()
    regions.clear()


threads.after_fork(forget_clients)


class WrongRegion(SetUpError):
    """botocore follows a redirection to another region, and obstore does not."""


def request(
    place: BucketLocation, plain: Callable[[Any], T], native: Callable[[Any], T] | None = None, sent: int = 0
) -> T:
    """One request, by botocore's client in `plain` or by obstore's in `native`, with a body of `sent` bytes.

    The clients' own retries know too few passing errors, and give up soon when many threads are throttled.
    """
    retries = 0
    while True:
        used = settings(place.bucket)
        seconds = _SLOW_UPLOAD_SECONDS if retries and sent > 2**20 else _SILENCE_SECONDS
        try:
            reply = (
                native(used.store(place.bucket, seconds)) if native and used.is_native else plain(used.client)
            )
            _has_answered.set()
            _has_worked.set()
            return reply
        except Exception as error:
            if native and (unfit := re.search("InvalidCertificate|NotPartial|not parse path", str(error))):
                if unfit[0] == "InvalidCertificate" and used.is_native:
                    used.is_native = False
                    logger.warning(
                        "obstore rejects the certificate of %s. botocore is slower.", used.endpoint
                    )
                native = None
                continue
            ours = _translate(place, used, error)
            most = len(_RETRY_SECONDS) if _has_answered.is_set() else _FIRST_CONTACT_RETRIES
            if not isinstance(ours, BlockingIOError) or retries >= most:
                raise ours from None  # S3's own text may quote a token
        time.sleep(_RETRY_SECONDS[retries] * random.uniform(0.5, 1.5))
        retries += 1


def _translate(place: BucketLocation, used: Settings, error: Exception) -> Exception:
    """What is worth another try becomes a `BlockingIOError`."""
    from botocore import exceptions as boto
    from obstore.exceptions import GenericError
    from urllib3.exceptions import HTTPError

    text = str(error).partition("\n\nDebug source")[0]  # obstore tells of a reply only in its text
    if isinstance(error, boto.ClientError):
        reply = error.response["ResponseMetadata"]
        details = {"Region": reply["HTTPHeaders"].get("x-amz-bucket-region")} | error.response["Error"]
        return _refusal(place, used, reply["HTTPStatusCode"], details)
    if status := re.search(r"non-2xx status code: (\d+)|redirect without LOCATION", text):
        return _refusal(place, used, int(status[1] or 301), dict(re.findall(r"<(\w+)>([^<]*)</", text)))
    if isinstance(error, boto.NoCredentialsError):
        advice = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give the host a role."
        return _bad_keys(used, f"{place}: there are no AWS credentials. {advice}")
    if "CERTIFICATE_VERIFY_FAILED" in text and not _has_worked.is_set():
        return SetUpError(f"{used.endpoint} is not trusted. For a private CA, set AWS_CA_BUNDLE. {text}")
    broken = boto.ConnectionError | boto.HTTPClientError | boto.IncompleteReadError | HTTPError | GenericError
    if isinstance(error, broken | boto.FlexibleChecksumError | boto.CredentialRetrievalError):
        advice = "" if _has_answered.is_set() else " Check AWS_ENDPOINT_URL and AWS_REGION."
        return BlockingIOError(redact(f"{place}: {text.rstrip('.')}.{advice}"))
    return (SetUpError if isinstance(error, boto.BotoCoreError) else OSError)(redact(f"{place}: {text}"))


def _bad_keys(used: Settings, message: str) -> Exception:
    """Keys that have worked may have been renewed since, or soon will be."""
    if not used.is_outdated:  # Many threads fail at once, and a reading is slow.
        used.is_outdated = True
        _read_settings.cache_clear()
    return (BlockingIOError if _has_worked.is_set() else SetUpError)(redact(message))


def _refusal(place: BucketLocation, used: Settings, status: int, details: dict[str, Any]) -> Exception:
    _has_answered.set()
    code = details.get("Code") or str(status)
    said = redact(f"{code}: {details.get('Message', '')}".rstrip(".: "))
    if code == "NoSuchBucket":
        return SetUpError(
            f"There is no bucket {place.bucket!r} at {used.endpoint}. Create it, or check its name and "
            "AWS_ENDPOINT_URL."
        )
    if re.match(_WRONG_REGION, code):
        return WrongRegion(
            f"s3://{place.bucket} is not in the region {used.region} ({said}). Set AWS_REGION to "
            f"{details.get('Region') or 'its own'}, and check AWS_ENDPOINT_URL."
        )
    if re.match(_WRONG_KEYS, code):
        return _bad_keys(
            used,
            f"{used.endpoint} does not accept the credentials for {place} ({said}). Check AWS_ACCESS_KEY_ID, "
            "AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or AWS_PROFILE.",
        )
    if code.startswith("PathStyle"):
        return SetUpError(f"{used.endpoint}: {said}. Run `aws configure set s3.addressing_style virtual`.")
    if status in (408, 429) or (status >= 500 and status != 501) or re.search(_TRANSIENT, code):
        return BlockingIOError(f"{place}: {said}")
    if status in (401, 403):
        return SetUpError(f"These AWS credentials give no access to {place} ({said}).")
    if status == 416:
        return EOFError()
    # OSError turns the first two numbers into FileNotFoundError and FileExistsError.
    number = {404: errno.ENOENT, 412: errno.EEXIST, 501: errno.ENOTSUP}.get(status)
    return OSError(number, said, str(place)) if number else OSError(f"{place}: {said}")
