"""What stands behind an `ocp.Checkpointer`, its async form and their subclasses, once we are installed."""

import dataclasses
from typing import Any

import orbax.checkpoint as ocp

from ....runtime.storage import locate
from ...directory.finding import open_folder
from ...format.checkpoint import Checkpoint
from ...format.manifest import ItemKind
from ...format.stock.old_layouts import LayoutError
from ...restoring.loading import read
from ...restoring.matching import Surgery
from ...restoring.step_reader import Request
from .. import internals, supervision
from ..errors import UnservedError, as_orbax_raises, refuse, refuse_other_processes
from ..items import v0_items
from .paths import PathSaver

_TREE = "items"


class Checkpointer:
    """Its methods take Orbax's arguments. One that raises `UnservedError` has done nothing."""

    def __init__(self, theirs: Any) -> None:
        """Orbax's own object has checked its arguments, and goes on describing checkpoints."""
        self._given = given = internals.options_of_checkpointer(theirs)
        self._handler = theirs.handler
        self._saver: PathSaver | None = None
        refuse_other_processes(given.processes)
        refuse(temporary_path_class=given.temporary_path_class)
        self._is_bare = type(self._handler) is not ocp.CompositeCheckpointHandler
        if self._is_bare and v0_items.kind_of(self._handler) is not ItemKind.TREE:
            raise UnservedError(
                f"A {type(self._handler).__name__} of its own has no place for our checksums."
            )
        flags = supervision.present.applied_to(supervision.present.default_flags(given.timeout))
        self._flags = dataclasses.replace(
            flags, async_checkpointing=isinstance(theirs, ocp.AsyncCheckpointer)
        )

    def _handler_of(self, item: str, args: Any) -> Any:
        return self._handler if self._is_bare else internals.handler_in(self._handler, item, args)

    def save(
        self, directory: Any, *args: Any, force: bool = False, custom_metadata: Any = None, **kwargs: Any
    ) -> None:
        given = internals.construct_checkpoint_args(self._handler, True, *args, **kwargs)
        each = {_TREE: given} if self._is_bare else given
        items = {name: v0_items.to_save(self._handler_of(name, x), x) for name, x in each.items()}
        if self._is_bare and items[_TREE].item.kind is not ItemKind.TREE:
            raise UnservedError(
                "Its tree has leaves that only a type handler of the program's own can store."
            )
        self._saver = self._saver or PathSaver(self._flags, self._given.folder_mode, self._given.on_commit)
        self._saver.save(directory, items, custom_metadata, replaces=force, is_bare=self._is_bare)

    def restore(self, directory: Any, *args: Any, **kwargs: Any) -> Any:
        self.wait_until_finished()
        if not (folder := locate(directory)).exists():
            raise FileNotFoundError(f"Checkpoint at {directory} not found.")
        given = internals.construct_checkpoint_args(self._handler, False, *args, **kwargs)

        def receivers(source: Checkpoint) -> dict[str, Any]:
            if self._is_bare:
                wanted = {source.state_item or _TREE: given}
            else:
                wanted = dict(given.items()) or dict.fromkeys(source.items)
            if missing := [name for name in wanted if name not in source.items]:
                raise KeyError(f"{folder} has no item {missing[0]}; it has {', '.join(source.items)}.")
            found = {}
            for name, each in wanted.items():
                each = (
                    each
                    if each is not None
                    else v0_items.Handlers({}, None).args_classes(name, source.items[name])[1]()
                )
                found[name] = v0_items.to_restore(self._handler_of(name, each), each, source, name)
            return found

        with as_orbax_raises():
            self._require_readable(folder)
            request = Request(items=receivers, surgery=Surgery(cast=True), wants_state=False)
            items = read(folder, lambda item: request, self._flags).items
        supervision.present.running()
        return next(iter(items.values())) if self._is_bare else ocp.handlers.CompositeResults(**items)

    def _require_readable(self, folder: Any) -> None:
        """Whatever else lies there is for Orbax to read, or to refuse in its own way."""
        try:
            source = open_folder(folder)
        except LayoutError as error:
            raise UnservedError(str(error)) from None
        if self._is_bare != all(source.folder(item) == folder for item in source.items):
            raise UnservedError(f"{folder} is not laid out as this checkpointer's handler expects.")

    def wait_until_finished(self) -> None:
        if self._saver:
            self._saver.wait()

    def check_for_errors(self) -> None:
        if self._saver:
            self._saver.poll()

    cancel = wait_until_finished
