"""One stored checkpoint, opened for reading. Nothing here needs a mesh, a lock or write access."""

import abc
import contextlib
import functools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...runtime.concurrency.bounded_io import for_each
from ...runtime.concurrency.progress import Progress
from ...runtime.errors import DamageError, UsageError
from ...runtime.storage import Location
from ..arrays.tiling import Index, Tiling, box_of, cut, indices
from ..arrays.tree import STATE_NAMES, Leaf
from . import orbax_metadata
from .manifest import ITERATOR, Item, Manifest

ChunkId = tuple[Leaf, Index]


class Files(dict[str, bytes]):
    """An item that is a few files, by relative path.

        manager.save(step, state, items={"tokenizer": Files({"vocab.txt": b"..."}), "code": Path("src")})

    A `pathlib.Path` to a file or folder is saved as one too.
    """


class Checkpoint(abc.ABC):
    """A stored step, as `open_checkpoint` returns it, for tools that go through it leaf by leaf.

        stored = open_checkpoint("runs/demo/checkpoints")
        for leaf in stored.leaves.values():
            print(leaf.path, leaf.type_name, stored.read(leaf).mean() if leaf.has_chunks else leaf.text)

    Every method raises `DamageError` rather than return bytes that were not saved.

    Attributes:
        location: its folder, or its one file.
        step: its number, if it has one.
        manifest: None for a checkpoint that another program wrote.
        items: its named parts: trees, JSON, iterators and files.
    """

    location: Location
    step: int | None
    manifest: Manifest | None
    items: dict[str, Item]

    @property
    def trees(self) -> list[str]:
        """The names of the items that have leaves."""
        return [name for name, item in self.items.items() if item.has_leaves]

    @functools.cached_property
    def state_item(self) -> str | None:
        """The name of the tree that is the state: the one with a usual name for that, or the only one."""
        if self.trees and not state_among(self.trees):
            raise UsageError(
                f"{self.location} holds several trees ({', '.join(self.trees)}); name the folder of one."
            )
        return state_among(self.trees)

    @property
    def leaves(self) -> dict[str, Leaf]:
        """The state's leaves, by stored name."""
        return self.tree(self.state_item) if self.state_item else {}

    @abc.abstractmethod
    def tree(self, item: str) -> dict[str, Leaf]:
        """The leaves of one of the trees, by stored name."""

    def read(self, leaf: Leaf) -> np.ndarray:
        """One whole array, on the host."""
        array = np.empty(leaf.shape, leaf.numpy_dtype)

        def fill(index: Index) -> None:
            array[box_of(leaf.shape, leaf.chunk_shape, index)] = self.read_chunk(leaf, index)

        for_each(indices(leaf.chunk_grid), fill)
        return array

    def read_chunk(self, leaf: Leaf, index: Index) -> np.ndarray:
        """One chunk, without its padding."""
        box = box_of(leaf.shape, leaf.chunk_shape, index)
        return cut(self.read_chunks([(leaf, index)])[0], tuple(slice(part.stop - part.start) for part in box))

    @abc.abstractmethod
    def read_chunks(
        self, chunks: Sequence[ChunkId], places: Mapping[int, np.ndarray] = {}
    ) -> list[np.ndarray]:
        """Each chunk as an array, which at the far edges may be padded.

        `places` offers bytes to hold some of them, by position in `chunks`. The offer need not be taken.
        """

    def chunked_for(self, leaf: Leaf, wanted: Tiling) -> Leaf:
        """The leaf with the chunks to read for these cells. Only a format without chunks has a choice."""
        return leaf

    def reader_of(self, item: str) -> "Checkpoint":
        """This one, unless another writer has added the item."""
        return self

    def holders(self, leaf: Leaf) -> Tiling | None:
        """Which processes can read each chunk; None if all can read all."""
        return None

    def data_states(self) -> list[Any] | None:
        """The state of each saving process's data iterator, if any was saved."""
        found = self.positions(ITERATOR)
        return None if found is None else list(found)

    @abc.abstractmethod
    def positions(self, item: str) -> Sequence[Any] | None:
        """As `data_states`, for any iterator."""

    @abc.abstractmethod
    def file(self, item: str, name: str) -> bytes:
        """A small file of an item."""

    @abc.abstractmethod
    def has_file(self, item: str, name: str) -> bool: ...

    @abc.abstractmethod
    def file_names(self, item: str) -> list[str]:
        """Those of an item that is not a tree."""

    def folder(self, item: str) -> Location:
        return self.location / item

    def json(self, item: str, name: str = orbax_metadata.JSON_FILE) -> Any:
        with parsing(f"{item}/{name}"):
            return json.loads(self.file(item, name))

    def check_files(  # noqa: B027
        self, part: int = 0, parts: int = 1, progress: Progress | None = None, without: Collection[str] = ()
    ) -> None:
        """Checks the files that have a checksum and hold no chunks, or one of several `parts` of them.

        `without` names items to pass over.
        """

    @property
    @abc.abstractmethod
    def has_orbax_layout(self) -> bool:
        """Whether a program written for Orbax, such as Google's MaxText, arranged the state."""

    def doubts(self) -> list[str]:
        """What may be wrong with the values without any check being able to tell."""
        return []


def state_among(trees: Sequence[str]) -> str | None:
    usual = (name for name in STATE_NAMES if name in trees)
    return next(usual, trees[0] if len(trees) == 1 else None)


@contextlib.contextmanager
def parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DamageError(f"{what} cannot be understood: {error}") from error
