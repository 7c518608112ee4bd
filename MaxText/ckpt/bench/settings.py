"""What to measure. Plain data, which the command hands to its processes as JSON."""

import dataclasses
import importlib.util
import typing
from collections.abc import Sequence

from ... import pyconfig
from ...runtime.errors import UsageError

MODES = ("direct", "single_slice", "striped")
SYNTHETIC_ARRAYS = {"large": 32, "small": 1000}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The command's options; its --help explains each."""

    workload: str = "large"
    scale: float = 1.0
    arrays: int | None = None
    unscanned: bool = False
    values: typing.Literal["normal", "bits"] = "normal"
    hosts: int = 1
    devices: int = 8
    slices: int = 1
    modes: Sequence[str] = ("direct",)
    other_mesh: Sequence[int] | None = None
    compare: bool = False
    torch: bool = False
    repeats: int = 3
    fresh: int = 3
    flags: Sequence[str] = ()

    @property
    def needs_collectives(self) -> bool:
        return self.hosts > 1 and set(self.modes) != {"direct"}

    def config(self) -> pyconfig.Config:
        """The trainer's config for this workload: the model's sizes, and the checkpoint flags."""
        flags = ["run_name=bench", "dataset_type=synthetic", *self.flags]
        if self.workload not in SYNTHETIC_ARRAYS:
            flags.append(f"model_name={self.workload}")
        if self.unscanned:
            flags.append("scan_layers=false")
        return pyconfig.initialize([str(pyconfig.configs_folder() / "base.yml"), *flags], environ={})

    def check(self) -> None:
        """Refuses what cannot run, before any process is started."""
        config = self.config()
        if config.enable_emergency_checkpoint or not config.enable_checkpointing:
            raise UsageError("This measures saves to DIRECTORY: leave them on, and the local tier off.")
        if self.arrays and self.workload not in SYNTHETIC_ARRAYS:
            raise UsageError("--arrays is for the workloads large and small; use --scale for a model.")
        if self.torch and (self.hosts > 1 or self.other_mesh):
            raise UsageError("--torch measures one host and one mesh.")
        if self.torch and not importlib.util.find_spec("torch"):
            raise UsageError("--torch needs PyTorch: pip install torch.")
        units, noun = (self.hosts, "hosts") if self.hosts > 1 else (self.devices, "devices of one host")
        if units % self.slices:
            raise UsageError(f"--slices {self.slices} does not divide the {units} {noun}.")
        if self.other_mesh:
            data, fsdp, tensor = self.other_mesh
            if data * fsdp * tensor != self.hosts * self.devices:
                raise UsageError(
                    f"--other-mesh {data} {fsdp} {tensor} has {data * fsdp * tensor} devices, but "
                    f"{self.hosts} host(s) with {self.devices} each have {self.hosts * self.devices}."
                )
