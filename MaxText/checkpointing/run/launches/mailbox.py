"""A launch's side of `save-now` and `stop`: the notes that it finds, and the answers that it gives.

1. The command (`steering`) writes an empty note beside the record of the newest launch. Its name says which
   launch it is for, so no later one can obey it.
2. Process 0 finds the note when it next renews the lease, removes it, and tells the manager's `Schedule`.
3. The schedule turns it into a step on which all processes agree, and which they save.
4. Once that save has ended, process 0 puts the answer into the launch's record, which the command is reading.
"""

import contextlib
import re
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal, NamedTuple, TypedDict

from ....runtime.storage import Location

Kind = Literal["save", "stop"]

_MOST_ANSWERS = 32


class Note(NamedTuple):
    kind: Kind
    id: str

    def beside(self, record: Location) -> Location:
        return record.parent / f"{record.name}.{self.kind}.{self.id}"


class Answer(TypedDict):
    step: int
    problem: str | None


class Mailbox:
    """The lease's thread calls `collect` and `answers`, and the training loop's calls the rest."""

    def __init__(self, record: Location, on_answer: Callable[[], None]) -> None:
        self._record, self._on_answer = record, on_answer
        self._note_name = re.compile(rf"{re.escape(record.name)}\.(save|stop)\.([0-9a-f]{{16}})")
        self._listener: Callable[[Note], None] | None = None
        self._seen: set[Note] = set()
        self._saves: dict[str, tuple[int, Future[None]]] = {}

    def listen(self, listener: Callable[[Note], None]) -> None:
        """`listener` runs on the lease's thread."""
        self._listener = listener

    def collect(self, names: list[str]) -> None:
        """Step 2, given the names that lie beside the record."""
        for found in filter(None, map(self._note_name.fullmatch, names)):
            note = Note("stop" if found[1] == "stop" else "save", found[2])
            if self._listener and note not in self._seen:
                self._seen.add(note)
                self._listener(note)
                with contextlib.suppress(OSError):
                    note.beside(self._record).remove_file()

    def answer(self, note: Note, step: int, save: Future[None]) -> None:
        """Step 4. The answer is the outcome of `save`, and replaces an earlier one."""
        self._saves = dict([*self._saves.items(), (note.id, (step, save))][-_MOST_ANSWERS:])
        save.add_done_callback(lambda _: self._on_answer())

    def answers(self) -> dict[str, Answer]:
        """By the id of the note."""
        return {
            note: Answer(step=step, problem=str(error) if (error := save.exception()) else None)
            for note, (step, save) in self._saves.items()
            if save.done()
        }
