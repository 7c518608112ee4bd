"""Which stored leaf each leaf of a template gets: strictly, or with the surgery that was asked for."""

import collections
import dataclasses
import fnmatch
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from ...runtime.errors import UsageError
from ..arrays.tree import FlatTrees, Kind, Leaf, dotted, is_python_scalar


@dataclasses.dataclass(frozen=True, kw_only=True)
class Surgery:
    """Ways in which a template may differ from what is stored. A restore logs what it did.

        load(path, state, surgery=Surgery(keep_missing=True, rename={"params/old": "params/new"}))

    A path stands for all below it too, and "" for the whole tree. Its keys are joined by "/" or ".", and may
    hold either.

    Attributes:
        keep_missing: a leaf that is not stored keeps the template's value.
        cast: a leaf of another type is converted to the template's, as NumPy's `astype` does.
        rename: the template's path for each stored path.
        transpose: the template's paths, or patterns such as "*/kernel", of arrays that are stored with their
            axes reversed. Or a dict that gives for each the `axes` of NumPy's `transpose`. The first counts.
    """

    keep_missing: bool = False
    cast: bool = False
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    transpose: Sequence[str] | Mapping[str, Sequence[int] | None] = ()

    def __post_init__(self) -> None:
        if isinstance(self.transpose, str | bool):
            raise UsageError(f"transpose takes a list of paths or patterns, not {self.transpose!r}.")


class Found(NamedTuple):
    """The stored leaf for one of the template's."""

    leaf: Leaf
    axes: tuple[int, ...] | None = None
    """If it is to be transposed."""
    may_cast: bool = False

    @property
    def as_read(self) -> Leaf:
        return self.leaf.transposed(self.axes) if self.axes else self.leaf


@dataclasses.dataclass
class Match:
    stored: list[Found | None] = dataclasses.field(default_factory=list)
    """For each leaf of the template. None if it takes the template's own value."""
    problems: list[str] = dataclasses.field(default_factory=list)
    """One aligned line for each leaf that is missing, extra, reshaped or retyped."""
    done: list[str] = dataclasses.field(default_factory=list)
    """One line for each leaf that surgery has touched."""


def match(
    trees: Mapping[str, Mapping[str, Leaf]],
    wanted: FlatTrees,
    surgery: Surgery,
    may_skip: Callable[[Leaf], bool],
    cast_items: Collection[str] = (),
) -> Match:
    result, rows = Match(), []
    stored = [leaf for leaves in trees.values() for leaf in leaves.values() if leaf.kind is not Kind.EMPTY]
    have = _by_new_name(stored, wanted.leaves, surgery.rename, result.problems)
    orders = _orders(wanted.leaves, surgery, result.problems)
    for leaf, value in zip(wanted.leaves, wanted.values, strict=True):
        found = None if leaf.kind is Kind.EMPTY else have.pop((leaf.item, leaf.name), None)
        if found is None:
            result.stored.append(None)
            if leaf.kind is Kind.EMPTY:
                continue
            if surgery.keep_missing and not isinstance(value, jax.ShapeDtypeStruct):
                result.done.append(f"{leaf.label} is not stored, and keeps the template's value")
            else:
                rows.append(
                    (leaf.label, "not stored" + ", no value to keep" * surgery.keep_missing, leaf.type_name)
                )
            continue
        axes = orders.get((leaf.item, leaf.name)) if len(found.shape) == len(leaf.shape) else None
        result.stored.append(how := Found(found, axes, surgery.cast or leaf.item in cast_items))
        if found.name != leaf.name:
            result.done.append(f"{leaf.label} is read from {found.path}")
        if axes:
            result.done.append(f"{leaf.label} is transposed from {found.type_name}")
        if _fits(how.as_read, leaf, value):
            continue
        if not (how.may_cast and _can_cast(how.as_read, leaf)):
            note = f" ({how.as_read.type_name} when transposed)" if axes else ""
            rows.append((leaf.label, f"stored {found.type_name}{note}", leaf.type_name))
        elif surgery.cast:
            result.done.append(f"{leaf.label} is cast from {found.dtype} to {leaf.dtype}")
    rows += [(leaf.label, f"stored {leaf.type_name}", "") for leaf in have.values() if not may_skip(leaf)]
    widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
    result.problems += [
        f"{path:<{widths[0]}}   {was:<{widths[1]}}   {f'wanted {want}' if want else 'not wanted'}"
        for path, was, want in rows
    ]
    return result


def _by_new_name(
    leaves: list[Leaf], wanted: list[Leaf], rename: Mapping[str, str], problems: list[str]
) -> dict[tuple[str, str], Leaf]:
    spellings = collections.defaultdict(list)
    for leaf in wanted if rename else ():
        spellings[leaf.item, dotted(leaf.name)].append(leaf.name)
    named: dict[tuple[str, str], Leaf] = {}
    unused = set(rename)
    for leaf in leaves:
        name = leaf.name
        if olds := [old for old in rename if leaf.is_below(old)]:
            unused -= set(olds)
            old = max(olds, key=len)
            name = dotted(f"{rename[old]}{'.' * (not old)}{name[len(old) :]}").strip(".")
            name, *others = spellings[leaf.item, name] or [name]
            problems += [f"{leaf.label} could be renamed to {name} or to {x}" for x in others]
        if (other := named.setdefault((leaf.item, name), leaf)) is not leaf:
            problems.append(f"{other.label} and {leaf.label} would get the same name")
    problems += [f"{old} cannot be renamed: nothing is stored there" for old in sorted(unused)]
    return named


def _orders(
    wanted: list[Leaf], surgery: Surgery, problems: list[str]
) -> dict[tuple[str, str], tuple[int, ...]]:
    """The axes of each array that is to be transposed, by item and name."""
    asked = surgery.transpose if isinstance(surgery.transpose, Mapping) else dict.fromkeys(surgery.transpose)
    orders: dict[tuple[str, str], tuple[int, ...]] = {}
    for pattern, axes in asked.items():
        named = [
            x for x in wanted if x.is_below(pattern) or fnmatch.fnmatchcase(dotted(x.name), dotted(pattern))
        ]
        arrays = [leaf for leaf in named if len(leaf.shape) > 1 and not leaf.key_impl]
        if not arrays:
            problems.append(f"{pattern} cannot be transposed: the template has no matrix there")
        for leaf in (leaf for leaf in arrays if (leaf.item, leaf.name) not in orders):
            own = list(range(len(leaf.shape)))
            if axes is None or sorted(axes) == own:
                orders[leaf.item, leaf.name] = tuple(own[::-1] if axes is None else axes)
            else:
                problems.append(f"{leaf.label} is {leaf.type_name}, so {axes} is no order of its axes")
    return orders


def _fits(stored: Leaf, wanted: Leaf, value: Any) -> bool:
    if (stored.shape, stored.dtype, stored.key_impl) == (wanted.shape, wanted.dtype, wanted.key_impl):
        return stored.has_chunks == wanted.has_chunks or is_python_scalar(value)
    # A Python number has no width. Flax starts `step` as one, and jit turns it into an int32.
    widthless = is_python_scalar(value) or (stored.kind is Kind.SCALAR and getattr(value, "weak_type", False))
    return widthless and stored.shape == wanted.shape == () and _family(stored) == _family(wanted)


def _family(leaf: Leaf) -> str | None:
    return next((family for family in ("int", "float", "complex", "bool") if family in leaf.dtype), None)


def _can_cast(stored: Leaf, wanted: Leaf) -> bool:
    plain = stored.has_chunks and wanted.has_chunks and not (stored.key_impl or wanted.key_impl)
    return plain and stored.shape == wanted.shape
