import contextlib
import logging
import sys

import pytest

from MaxText import checkpointing, pyconfig
from MaxText.ckpt.__main__ import main
from MaxText.runtime import errors
from MaxText.runtime.log import log_to_console, logger
from MaxText.runtime.redaction import redact
from MaxText.runtime.storage import locate


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("at http://me:pw@host:9000/a.", "at http://***@host:9000/a."),
        ("http://me:p@s/s@host/a and me@host", "http://***@host/a and me@host"),
        ("/here/https:/me:pw@host/a", "/here/https:/***@host/a"),
        ("https://token@host/a", "https://***@host/a"),
        (
            "https://host/a?X-Amz-Signature=ab&part=1&token=c",
            "https://host/a?X-Amz-Signature=***&part=1&token=***",
        ),
        ("hf_access_token=abc steps=5", "hf_access_token=*** steps=5"),
        ("['M_HF_ACCESS_TOKEN=abc', 'x']", "['M_HF_ACCESS_TOKEN=***', 'x']"),
        ("password='a b' x", "password='***' x"),
        ('{"wandb_api_key": "abc", "a": "b"}', '{"wandb_api_key": "***", "a": "b"}'),
        ("Authorization: Bearer ya29.abcdefghijkl", "Authorization: Bearer ***"),
        (f"'hf_{'aB3' * 12}' is no flag", "'hf_***' is no flag"),
    ],
)
def test_secrets_are_hidden_and_the_rest_stays(text, shown):
    assert redact(text) == shown
    assert redact(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "gs://bucket/runs/me@lab/10",
        "http://host:9000/bucket/me@lab",
        "file:///data/a:b@c",
        "eos_token=</s> tokenizer_path=a.json hf_access_token=''",
        "Set AWS_SECRET_ACCESS_KEY, or AWS_PROFILE.",
    ],
)
def test_other_text_stays(text):
    assert redact(text) == text


def test_a_config_keeps_its_shape():
    config = {
        "hf_access_token": "abc",
        "password": "",
        "eos_token": "</s>",
        "more": [{"url": "s3://a:b@c"}, 5],
    }
    assert redact(config) == config | {"hf_access_token": "***", "more": [{"url": "s3://***@c"}, 5]}
    assert config["hf_access_token"] == "abc"


def test_credentials_of_the_environment_are_hidden_wherever_they_stand(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "FwoGZXIvYXdzEBY\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "header")
    assert redact(r"Invalid header value b'FwoGZXIvYXdzEBY\n'") == r"Invalid header value b'***\n'"


def test_errors_and_their_records_hold_no_secret():
    assert repr(errors.UsageError("http://me:pw@host")) == "UsageError('http://***@host')"
    assert errors.to_record(ValueError("http://me:pw@host"))["message"] == "ValueError: http://***@host"


def test_a_programs_own_log_handler_gets_no_secret(monkeypatch):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(handler.format(record))
    monkeypatch.setattr(logger, "handlers", [handler])
    logger.error("%s is 100%% down", "http://me:pw@host", exc_info=OSError("http://me:pw@host"))
    assert lines == ["http://***@host is 100% down\nOSError: http://***@host"]


@pytest.fixture
def console(monkeypatch, capsys):
    """Undoes what an entry point sets."""
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    return capsys


def test_an_entry_point_hides_secrets_in_a_traceback_and_in_a_wrong_argument(console):
    log_to_console()
    sys.excepthook(ValueError, ValueError("http://me:pw@host"), None)
    assert console.readouterr().err == "ValueError: http://***@host\n"
    with pytest.raises(SystemExit):
        main(["ls", "run", "hf_access_token=canary"])
    assert "arguments: hf_access_token=***" in console.readouterr().err


def test_flags_are_echoed_without_secrets():
    flags = ["run_name=x", "grain_train_files=https://me:pw@host/t", "--print-config"]
    assert '"https://***@host/t"' in pyconfig.printout(flags, {})
    with pytest.raises(errors.UsageError, match="set twice") as refusal:
        pyconfig.initialize(["hf_access_token=a canary", "hf_access_token=canary"], {})
    assert "canary" not in str(refusal.value)


def test_keys_in_a_buckets_path_are_refused():
    with pytest.raises(errors.UsageError, match=r"s3://\*\*\*@bucket/run names no bucket"):
        locate("s3://id:can/ary@bucket/run")


def test_a_run_stores_no_secret_of_its_config_or_of_its_failure(tmp_path):
    config = {"hf_access_token": "canary", "url": "http://me:canary@host", "steps": 5}
    with (
        contextlib.suppress(ValueError),
        checkpointing.CheckpointManager(tmp_path, config=config) as run,
    ):
        run.save(0, {"w": 1})
        raise ValueError(config["url"])
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"canary" not in stored
    assert b"ValueError: http://***@host" in stored
    manifest = checkpointing.open_checkpoint(tmp_path).manifest
    assert checkpointing.config_changes(manifest.config, config | {"steps": 6}) == {"steps": (5, 6)}
