"""From the text that a person typed to a value of the flag's declared type.

The type decides how text is read, never YAML's guess: `007` is seven as a step count and "007" as a run name.
"""

import dataclasses
import decimal
import math
import re
import types
from typing import Annotated, Any, Literal, get_args, get_origin

import yaml

from ..runtime import storage
from ..runtime.errors import UsageError

_NOTHING = ("", "None", "null")
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True}
_TRUTHS |= {"false": False, "no": False, "off": False, "0": False}


def parse(text: str, declared: Any) -> Any:
    """Reads `text` as the type `declared`, and passes the value through the checks annotated on it.

    The message of the `ValueError` says what was expected.
    """
    kind, *checks = get_args(declared) if get_origin(declared) is Annotated else (declared,)
    if get_origin(kind) is not Literal and types.NoneType in get_args(kind):
        return None if text in (*_NOTHING, "none", "~") else parse(text, get_args(kind)[0])
    value = _choice(text, get_args(kind)) if get_origin(kind) is Literal else _READERS[kind](text)
    for check in checks:
        value = check(value)
    return value


def same(one: str, other: str) -> bool:
    """Whether two texts spell one value, for a flag whose type is not declared here."""
    return _spelling(one) == _spelling(other)


def _spelling(text: str) -> object:
    words = re.sub(r"""[][{}'"\s]""", "", text.lower())
    if words in _TRUTHS:
        return float(_TRUTHS[words])
    try:
        return float(words)
    except ValueError:
        return "" if words in ("none", "null", "~") else words


@dataclasses.dataclass(frozen=True)
class Range:
    """A check on a number. `special` is one value outside the range that has a meaning of its own."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    special: int | None = None

    def __call__(self, value: float) -> float:
        inside = (
            (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        )
        if inside or value == self.special:
            return value
        bounds = {
            "at least": self.at_least,
            "above": self.above,
            "at most": self.at_most,
            "below": self.below,
        }
        expected = " and ".join(f"{name} {bound}" for name, bound in bounds.items() if bound is not None)
        raise ValueError(f"It must be {expected}{'' if self.special is None else f', or {self.special}'}.")


def supported_path(text: str) -> str:
    """A check that storage could open this path. It reads nothing, and an empty path means "unset"."""
    if text:
        try:
            storage.locate(text)
        except UsageError as error:
            raise ValueError(str(error)) from None
    return text


def single_column(text: str) -> str:
    """A check that also takes MaxText's spelling of one column, `['text']`."""
    names = _texts(text) if text.startswith("[") else text.split(",")
    if len(names) != 1 or not names[0]:
        raise ValueError("It must name exactly one column.")
    return names[0]


def regular_expressions(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern} is not a regular expression: {error}.") from None
    return patterns


def unquote(text: str) -> str:
    """Drops the spaces and the pair of quotes that no shell has removed."""
    text = text.strip()
    return text[1:-1] if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"" else text


def _choice(text: str, choices: tuple[str, ...]) -> str:
    if text.lower() not in choices:
        raise ValueError(f"It must be one of {', '.join(choices)}.")
    return text.lower()


def _boolean(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError("It must be true or false.")
    return _TRUTHS[text.lower()]


def _boolean_or_auto(text: str) -> bool | str:
    if text.lower() not in (*_TRUTHS, "auto"):
        raise ValueError("It must be true, false or auto.")
    return _TRUTHS.get(text.lower(), "auto")


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise ValueError("It must be a number.") from None
    if not math.isfinite(number):
        raise ValueError("It must be a finite number.")
    return number


def _integer(text: str) -> int:
    _number(text)
    exact = decimal.Decimal(text)  # reads `1e4` as a float does, but rounds nothing
    if exact != int(exact):
        raise ValueError("It must be a whole number.")
    return int(exact)


def _string(text: str) -> str:
    return "" if text in _NOTHING else text


def _texts(text: str) -> tuple[str, ...]:
    """A list in brackets, or one item without them."""
    if not (text.startswith("[") and text.endswith("]")):
        return () if text in _NOTHING else (text,)
    try:
        items = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError:
        items = None
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError("It must be a list like ['a', 'b'], with each item in single quotes.")
    return tuple(items)


_READERS = {
    bool: _boolean,
    bool | Literal["auto"]: _boolean_or_auto,
    int: _integer,
    float: _number,
    str: _string,
    tuple[str, ...]: _texts,
}
