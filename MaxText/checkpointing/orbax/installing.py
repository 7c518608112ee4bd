"""Making Orbax's own classes and functions save and restore through us.

Their public methods are replaced in place, so `isinstance`, subclasses and earlier imports go on working.
Each instance has a stand-in behind it, unless we cannot serve it.
"""

import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import orbax.checkpoint as ocp

from ...runtime.log import logger
from . import private_names, v0, v1
from .bare import checkpointers, v1_functions
from .errors import UnservedError

_OURS = "_maxtext_stand_in"
_UNUSED = object()
_FUNCTIONS = (
    "save",
    "save_async",
    "save_checkpointables",
    "save_checkpointables_async",
    "load",
    "load_checkpointables",
)

_inside_orbax = contextvars.ContextVar("inside_orbax", default=False)
"""Orbax builds its classes from each other. What is left to it, is left to it whole."""


@functools.cache
def install() -> None:
    """From here on, Orbax's own classes save and restore through us, whenever they were imported.

        MaxText.checkpointing.orbax.install()
        manager = ocp.CheckpointManager("runs/demo")  # and whichever a library makes

    It covers `CheckpointManager`, `Checkpointer`, `AsyncCheckpointer`, `StandardCheckpointer` and
    `PyTreeCheckpointer`, and v1's `Checkpointer` and its functions that save and load. An instance that
    exists already stays on Orbax. So does one that we cannot serve, with a warning that says why.
    """
    _take_over_manager(ocp.CheckpointManager, v0.CheckpointManager)
    _take_over_manager(ocp.v1.training.Checkpointer, v1.Checkpointer)
    for kind in (ocp.Checkpointer, ocp.AsyncCheckpointer):
        _take_over_checkpointer(kind)
    replaced = {
        id(theirs := getattr(ocp.v1, name)): _function(theirs, getattr(v1_functions, name))
        for name in _FUNCTIONS
    }
    for module in list(sys.modules.values()):  # Each name for a function is bound anew.
        members = vars(module) if type(module) is type(sys) else {}
        members.update({name: replaced[id(x)] for name, x in list(members.items()) if id(x) in replaced})


def _take_over_manager(theirs: Any, ours: type) -> None:
    def stand_in(instance: Any, *args: Any, **keywords: Any) -> Any:
        _require_no_private_overrides(instance, theirs)
        inspect.signature(original).bind(instance, *args, **keywords)
        made = ours(*args, **keywords)
        if (
            theirs is ocp.CheckpointManager
            and type(instance).reached_preemption is not theirs.reached_preemption
        ):
            made._run.overridden_preemption = instance.reached_preemption
        return made

    original, leave = theirs.__init__, theirs.__exit__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        vars(self)[_OURS] = _unless_unserved(type(self).__name__, stand_in, self, *args, **keywords)
        if not vars(self)[_OURS]:
            with _leaving_to_orbax():
                original(self, *args, **keywords)

    def __exit__(self: Any, kind: Any, error: BaseException | None, traceback: Any) -> Any:
        if error and (made := vars(self).get(_OURS)):  # Orbax's own would close it without saying why.
            made.__exit__(kind, error, traceback)
        return leave(self, kind, error, traceback)

    theirs.__init__, theirs.__exit__, theirs.__getattr__ = __init__, __exit__, _private_attribute
    _pass_on(theirs, ours)


def _take_over_checkpointer(theirs: Any) -> None:
    """Orbax's object stays whole, so a single call that we cannot serve can still be left to it."""
    original = theirs.__init__

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        original(self, *args, **keywords)
        vars(self)[_OURS] = None if _inside_orbax.get() else _UNUSED

    def stand_in(instance: Any) -> Any:
        _require_no_private_overrides(instance, theirs)
        return checkpointers.Checkpointer(instance)

    def dispatching(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def dispatch(self: Any, *args: Any, **keywords: Any) -> Any:
            who, moves_data = type(self).__name__, name in ("save", "restore")
            # One that is only handed to a manager needs none.
            if vars(self).get(_OURS) is _UNUSED and moves_data:
                vars(self)[_OURS] = _unless_unserved(who, stand_in, self)
            if (made := vars(self).get(_OURS)) not in (None, _UNUSED) and not _inside_orbax.get():
                try:
                    if name == "save" and isinstance(self, ocp.AsyncCheckpointer):
                        self.wait_until_finished()  # for one that was left to Orbax
                    result = getattr(made, name)(*args, **keywords)
                    if moves_data:
                        return result
                except UnservedError as error:
                    _warn_once(who, str(error))
                    made.wait_until_finished()
            with _leaving_to_orbax():
                return method(self, *args, **keywords)

        return dispatch

    theirs.__init__ = __init__
    for name in _shared_names(theirs, checkpointers.Checkpointer):
        setattr(theirs, name, dispatching(name, vars(theirs)[name]))


def _pass_on(theirs: type, ours: type) -> None:
    def dispatching(name: str, member: Any) -> Any:
        is_property = isinstance(member, property)
        original = member.fget if is_property else member

        @functools.wraps(original)
        def dispatch(self: Any, *args: Any, **keywords: Any) -> Any:
            if made := vars(self).get(_OURS):
                return getattr(made, name) if is_property else getattr(made, name)(*args, **keywords)
            with _leaving_to_orbax():
                return original(self, *args, **keywords)

        return property(dispatch) if is_property else dispatch

    for name in _shared_names(theirs, ours):
        setattr(theirs, name, dispatching(name, vars(theirs)[name]))


def _shared_names(theirs: type, ours: type) -> list[str]:
    return [name for name in vars(ours) if not name.startswith("_") and name in vars(theirs)]


def _private_attribute(instance: Any, name: str) -> Any:
    made = vars(instance).get(_OURS)
    if made and name in (known := private_names.of(made)):
        return known[name]()
    raise AttributeError(f"{type(instance).__name__!r} object has no attribute {name!r}")


def _function(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def dispatch(*args: Any, **keywords: Any) -> Any:
        try:
            if not _inside_orbax.get():
                return ours(*args, **keywords)
        except UnservedError as error:
            _warn_once(f"call of {theirs.__name__}", str(error))
        with _leaving_to_orbax():
            return theirs(*args, **keywords)

    return dispatch


def _require_no_private_overrides(instance: Any, theirs: type) -> None:
    own = [kind for kind in type(instance).__mro__ if issubclass(kind, theirs) and kind is not theirs]
    if names := [
        x for kind in own for x in vars(kind) if x[0] == "_" != x[1:2] and callable(vars(theirs).get(x))
    ]:
        raise UnservedError(f"It overrides {names[0]}, which only Orbax would call.")


def _unless_unserved(who: str, make: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    try:
        return None if _inside_orbax.get() else make(*args, **keywords)
    except UnservedError as error:
        _warn_once(who, str(error))
        return None


@functools.cache
def _warn_once(who: str, reason: str) -> None:
    logger.warning("This %s stays on Orbax, without our checks and restarts. %s", who, reason)


@contextlib.contextmanager
def _leaving_to_orbax() -> Iterator[None]:
    token = _inside_orbax.set(True)
    try:
        yield
    finally:
        _inside_orbax.reset(token)
