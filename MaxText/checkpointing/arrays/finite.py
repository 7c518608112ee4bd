"""Whether arrays hold NaN or an infinity, and which step was the last one without."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from .checksums import raw_bytes

Flaw = Literal["inf", "nan"]
"""The worst that a leaf holds. They compare in that order."""
Flaws = Mapping[str, Flaw]
"""By the label of the leaf."""


def flaw_in(array: np.ndarray) -> Flaw | None:
    """Takes two integer maxima, which need no memory and are as quick for bfloat16 as for float32."""
    if not array.size or not (bits := _bits(array.dtype)):
        return None
    raw = raw_bytes(array)
    signed, unsigned = raw.view(bits.signed), raw.view(bits.unsigned)
    if bits.name.endswith("fnuz"):  # whose only NaN has the bits of -0.0
        return "nan" if signed.min() == -bits.sign else None
    if bits.name.endswith("fnu"):  # which has no sign
        return "nan" if unsigned.max() > bits.largest else None
    worst = max(int(signed.max()), int(unsigned.max()) - bits.sign)
    return None if worst <= bits.largest else "inf" if worst == bits.infinity else "nan"


class _Bits(NamedTuple):
    """A floating-point type, with its notable values as integers. NumPy is slow to name a type."""

    name: str
    signed: np.dtype[Any]
    unsigned: np.dtype[Any]
    sign: int
    largest: int
    infinity: int


@functools.cache
def _bits(dtype: np.dtype[Any]) -> _Bits | None:
    """None if all values are finite."""
    if not jnp.issubdtype(dtype, jnp.inexact) or (info := jnp.finfo(dtype)).bits < 8:
        return None
    signed, unsigned = (np.dtype(f"{kind}{info.bits // 8}") for kind in "iu")
    bounds = np.array([info.max, np.inf]).astype(info.dtype)
    largest, infinity = bounds.view(unsigned).tolist()
    sign = 1 << (info.bits - 1)
    return _Bits(dtype.name, signed, unsigned, sign, largest, infinity if np.isinf(bounds[1]) else -1)


def worst(found: Iterable[tuple[str, Flaw]]) -> dict[str, Flaw]:
    """Joins what was found in several chunks, or by several processes."""
    return dict(sorted(found))


def last_finite(going: Collection[int], staying: Sequence[int], flaws: Callable[[int], Flaws]) -> int | None:
    """The step among those `going` that must stay too: it has fewer flaws than the newest and all later ones.

    So a leaf that has its flaw in every step, such as a mask, keeps none. `staying` is in order.
    """

    @functools.cache
    def badness(step: int) -> tuple[int, int]:
        found = list(flaws(step).values())
        return found.count("nan"), found.count("inf")

    best = min(sorted(going, reverse=True), key=badness, default=None)
    rivals = (step for step in reversed(staying) if step == staying[-1] or step > (best or 0))
    return best if best is not None and all(badness(best) < badness(step) for step in rivals) else None
