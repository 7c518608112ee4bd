"""Where a launch gets its first state: the run's own checkpoint, another run's, or a seed."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from .. import checkpointing, convert, model, pyconfig
from ..pyconfig.resolve import resolve
from ..runtime.errors import CheckpointError, MismatchError, listing
from ..runtime.job.agreement import Channel
from ..runtime.job.mesh import name_axes
from ..runtime.log import logger
from . import identity, origin
from .identity import Basis, Use
from .origin import Origin

_RECORDED_CHANGES = (*pyconfig.ARITHMETIC, "global_batch_size")


class OtherBasis(Exception):
    """The checkpoint that was found gives another config than expected. Set up again, from `basis`."""

    def __init__(self, basis: Basis | None) -> None:
        self.basis = basis


def expected_basis(config: pyconfig.Config, channel: Channel) -> Basis | None:
    """The run's newest durable step, or else the load path. The restore reports what is wrong with them."""
    places: dict[Use, str] = {
        "resume": config.checkpoint_dir if config.enable_checkpointing else "",
        "load_full_state_path": config.load_full_state_path,
        "load_parameters_path": config.load_parameters_path,
    }

    def look(_: object) -> dict[str, Any] | None:
        for use, path in places.items():
            with contextlib.suppress(CheckpointError, OSError):
                if path:
                    return vars(Basis.of(checkpointing.open_checkpoint(path), use))
        return None

    found = channel.lead("looking for the run's config", look)
    return found and Basis(**found)


class Start:
    """A launch's config and mesh, and its first state.

    The first checkpoint that a restore opens decides the config. It is the expected one, unless it is in the
    local tier or the expected one is damaged. A fallback or a rollback to an older step keeps that config.
    """

    def __init__(
        self,
        settings: pyconfig.Settings,
        basis: Basis | None,
        mesh_of: Callable[[pyconfig.Config], jax.sharding.Mesh],
        is_final: bool = False,
    ) -> None:
        given = resolve(settings)
        plain = mesh_of(dataclasses.replace(given, ici_data_parallelism=given.ici_data_parallelism or 1))
        self._settle = functools.partial(identity.settle, settings, devices=plain.size)
        settled = self._settle(basis)
        if basis and settled.taken:
            logger.info("Not set, and so taken from %s: %s.", basis.name, ", ".join(settled.taken))
        self.config, self.mesh = settled.config, mesh_of(settled.config)
        if self.mesh.shape != plain.shape:
            logger.info(
                "fsdp=%d does not divide base_emb_dim=%d, so the nearest mesh that does is used: %s.",
                plain.shape["fsdp"],
                self.config.base_emb_dim,
                name_axes(self.mesh),
            )
        self.origin = Origin.named_by(self.config.to_dict())
        """Known to process 0, whose metadata a step keeps."""
        self._is_final, self._is_checked = is_final, False
        self._other: Basis | None = None
        self._read: Basis | None = None

    def state(
        self, manager: checkpointing.CheckpointManager, abstract: Any, batches: Any, channel: Channel
    ) -> tuple[Any, checkpointing.Restored | None]:
        """The state and, if it is this run's own, its checkpoint.

        Raises:
            OtherBasis: on all processes, before any array is read.
        """
        try:
            state, restored = self._state(manager, abstract, batches)
        except MismatchError:
            other = channel.run(
                "comparing configs",
                lambda _: self._other and vars(self._other),
                lambda votes: next(filter(None, votes), None),
            )
            if other:
                raise OtherBasis(Basis(**other)) from None
            raise
        if self._read and self._read.use != "load_parameters_path":
            self._report_changes(self._read, manager)
        return state, restored

    def _state(
        self, manager: checkpointing.CheckpointManager, abstract: Any, batches: Any
    ) -> tuple[Any, checkpointing.Restored | None]:
        config = self.config
        if restored := manager.restore(abstract, batches, adapt=functools.partial(self._adapt, "resume")):
            return restored.state, restored
        load = functools.partial(checkpointing.load, options=manager.options, config=config.to_dict())
        if path := config.load_full_state_path:
            adapt = functools.partial(self._adapt, "load_full_state_path")
            return load(path, abstract, data_iterator=batches, adapt=adapt), None
        if path := config.load_parameters_path:
            adapt = functools.partial(self._adapt, "load_parameters_path")
            params = load(path, {"params": abstract["params"]}, adapt=adapt)["params"]
            return model.create_state(config, self.mesh, params), None
        if not self._is_final and self._settle(None).config != config:
            raise OtherBasis(None)
        if config.enable_checkpointing:
            logger.info("There is no checkpoint yet; starting from step 0.")
        self._is_checked = True
        return model.create_state(config, self.mesh, None), None

    def _adapt(self, use: Use, stored: checkpointing.Checkpoint, template: Any) -> checkpointing.Adaptation:
        """A restore calls this before it claims the folder, so a refused launch stops no other job."""
        self._read = Basis.of(stored, use)
        if not self._is_checked:
            self._check(self._read, stored)
            self._is_checked = True
        if use == "load_parameters_path":
            return convert.adapt_params(self.config, stored, template)
        how = convert.adapt_state(self.config, stored, template)
        return dataclasses.replace(how, needs_data_position=not self.config.allow_fresh_data)

    def _check(self, basis: Basis, stored: checkpointing.Checkpoint) -> None:
        settled = self._settle(basis)
        if settled.problems:
            raise MismatchError(f"This launch cannot go on from {basis.name}:{listing(settled.problems)}")
        if settled.config != self.config and not self._is_final:
            self._other = basis
            raise MismatchError(f"{basis.name} was saved with another config than expected.")
        if jax.process_index() == 0:
            is_own = basis.use == "resume"
            self.origin = origin.continued(stored, self.config) if is_own else self.origin.read_from(stored)

    def _report_changes(self, basis: Basis, manager: checkpointing.CheckpointManager) -> None:
        changes = {
            key: f"{key} {was!r} -> {now!r}"
            for key, (was, now) in checkpointing.config_changes(basis.flags, self.config.to_dict()).items()
        }
        if changes:
            logger.info("Changed since that checkpoint: %s.", ", ".join(changes.values()))
        if recorded := [text for key, text in changes.items() if key in _RECORDED_CHANGES]:
            manager.note(f"Changed since {basis.name}: {', '.join(recorded)}.")
