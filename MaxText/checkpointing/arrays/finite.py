"""Whether arrays hold NaN or an infinity, and which step was the last one without."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from .checksums import raw_bytes

Flaw = Literal["inf", "nan"]
"""The worst that a leaf holds. They compare in that order."""
Flaws = Mapping[str, Flaw]
"""By the label of the leaf."""


def flaw_in(array: np.ndarray) -> Flaw | None:
    """Takes two integer maxima, which need no memory and are as quick for bfloat16 as for float32."""
    if not array.size or not (limits := _limits(array.dtype)):
        return None
    width, largest, infinity = limits
    signed, unsigned = (raw_bytes(array).view(f"{kind}{width}") for kind in "iu")
    sign = 1 << (8 * width - 1)
    if array.dtype.name.endswith("fnuz"):  # whose only NaN has the bits of -0.0
        return "nan" if signed.min() == -sign else None
    if array.dtype.name.endswith("fnu"):  # which has no sign
        return "nan" if unsigned.max() > largest else None
    worst = max(int(signed.max()), int(unsigned.max()) - sign)
    return None if worst <= largest else "inf" if worst == infinity else "nan"


@functools.cache
def _limits(dtype: np.dtype[Any]) -> tuple[int, int, int] | None:
    """The bytes of one number, and the bits of the largest one and of infinity. None if all are finite."""
    if not jnp.issubdtype(dtype, jnp.inexact) or (info := jnp.finfo(dtype)).bits < 8:
        return None
    width = info.bits // 8
    bounds = np.array([info.max, np.inf]).astype(info.dtype)
    largest, infinity = bounds.view(f"u{width}").tolist()
    return width, largest, infinity if np.isinf(bounds[1]) else -1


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
