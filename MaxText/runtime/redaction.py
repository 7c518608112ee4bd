"""Takes tokens and passwords out of what is printed, stored or exported."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"

# Not every name that ends in "token": a tokenizer has an eos_token.
_NAME = (
    r"(?:(?:access|api|auth|bearer|hf|hub|refresh|security|session)[_-]?token"
    r"|(?:api|private|secret|secret[_-]?access)[_-]?key|passw(?:or)?d|secret)"
)
_SECRET_KEY = re.compile(rf"(?:^token|{_NAME})$", re.IGNORECASE)
_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_SHORTEST_VARIABLE = 12  # a stand-in such as "test" would be found in ordinary words
# Group 1 stays, and the rest of the match is hidden.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"""(\w\w://?)[^\s/:@'"]*:(?!\d+/)[^\s"]*(?=@)""",  # USER:PASSWORD@; pathlib leaves one slash
        r"""(https?://?)[^\s/'"]+(?=@)""",  # TOKEN@
        r"""([?&](?:[\w-]*(?:token|signature|credential)|sig|key)=)[^\s&'"]+""",
        rf"""({_NAME}(?:=|['"]?: (?=['"]))(['"]))(?:(?!\2).)+""",
        rf"""({_NAME}[=:])[^\s'"]+""",
        r"(\bBearer )[\w.~+/=-]{12,}",
        r"(\bhf_)[a-z0-9]{30,}",
    )
]


def redact(value: Any) -> Any:
    """Text without its secrets. Of mappings and lists, such as a config, a copy without theirs.

    Secrets are a URL's user, password and signature, the value of a name such as `hf_access_token`, and
    the credentials in this process's environment.

        redact("https://me:pw@host/a")  # "https://***@host/a"
        redact({"hf_access_token": "abc", "steps": 5})  # {"hf_access_token": "***", "steps": 5}
    """
    if isinstance(value, Mapping):
        return {key: HIDDEN if _is_secret(key, item) else redact(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(redact, value))
    if not isinstance(value, str):
        return value
    for name in _VARIABLES:
        if len(secret := os.environ.get(name, "").strip()) >= _SHORTEST_VARIABLE:
            value = value.replace(secret, HIDDEN)
    for pattern in _PATTERNS:
        value = pattern.sub(rf"\1{HIDDEN}", value)
    return value


def _is_secret(key: object, item: object) -> bool:
    return isinstance(item, str) and bool(item and _SECRET_KEY.search(str(key)))
