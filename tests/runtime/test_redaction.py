import logging

import pytest

from MaxText.runtime import errors
from MaxText.runtime.log import logger
from MaxText.runtime.redaction import redact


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
