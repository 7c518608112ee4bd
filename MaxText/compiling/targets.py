"""The machines that can be compiled for, by names such as v5e-64, 2xv5p-128 and h100-32."""

import dataclasses
import importlib.resources
import importlib.util
import os
import re
from typing import Any

from jax.experimental import topologies

from ..runtime.errors import UsageError

_GIB = 2**30
_GPUS_A_NODE, _CHIPS_A_HOST = 8, 4


@dataclasses.dataclass(frozen=True)
class Chip:
    platform: str
    kind: str
    nbytes: float
    """What programs can use of its memory."""
    cores: int = 1
    """With two, they act as one device, slices have three axes, and a name counts cores and not chips."""
    topology: str = ""


CHIPS = {
    "h100": Chip("cuda", "NVIDIA H100 80GB HBM3", 85e9),
    "v4": Chip("tpu", "TPU v4", 30.75 * _GIB, cores=2, topology="v4"),
    "v5e": Chip("tpu", "TPU v5 lite", 15.75 * _GIB, topology="v5e"),
    "v5p": Chip("tpu", "TPU v5", 95 * _GIB, cores=2, topology="v5"),
    "v6e": Chip("tpu", "TPU v6 lite", 31.25 * _GIB, topology="v6e"),
}


@dataclasses.dataclass(frozen=True)
class Target:
    """`slices` of `chips` each. A GPU node is a slice, with a process for each GPU."""

    name: str
    chip: Chip
    slices: int
    chips: int

    @staticmethod
    def named(name: str) -> "Target":
        """Raises `UsageError` for a name that describes no machine."""
        found = re.fullmatch(r"(?:([1-9]\d*)x)?(\w+)-([1-9]\d*)", name.lower().replace("v5litepod", "v5e"))
        if not found or found[2] not in CHIPS:
            raise UsageError(
                f"--target {name}: write [SLICESx]CHIP-SIZE, such as v5e-64, 2xv5p-128 or h100-32. The chips "
                f"are {', '.join(CHIPS)}."
            )
        slices, chip, size = int(found[1] or 1), CHIPS[found[2]], int(found[3])
        if chip.platform == "cuda":
            if size > _GPUS_A_NODE and size % _GPUS_A_NODE:
                raise UsageError(f"--target {name}: more than {_GPUS_A_NODE} GPUs must fill whole nodes.")
            return Target(name, chip, slices * -(-size // _GPUS_A_NODE), min(size, _GPUS_A_NODE))
        if size.bit_count() > 1 or size < _CHIPS_A_HOST * chip.cores:
            raise UsageError(f"--target {name}: the size is a power of 2 from {_CHIPS_A_HOST * chip.cores}.")
        return Target(name, chip, slices, size // chip.cores)

    @property
    def devices_a_process(self) -> int:
        return 1 if self.chip.platform == "cuda" else _CHIPS_A_HOST

    @property
    def nbytes(self) -> int:
        """What JAX may use on one device. Of a GPU it takes three quarters, unless it is told otherwise."""
        if self.chip.platform == "tpu":
            return int(self.chip.nbytes)
        share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
        return int(self.chip.nbytes * float(share or 0.75))

    @property
    def has_compiler(self) -> bool:
        return bool(
            importlib.util.find_spec("libtpu" if self.chip.platform == "tpu" else "jax_cuda13_plugin")
        )

    @property
    def topology(self) -> dict[str, Any]:
        """The arguments of JAX's `get_topology_desc`."""
        if self.chip.platform == "cuda":
            figures = importlib.resources.files(__package__).joinpath("h100.txtpb").read_text("utf-8")
            shape = f"{self.slices}x{self.chips}x1"
            return {"platform": "cuda", "topology_name": "h100", "target_config": figures, "topology": shape}
        sides = [2, 2, 1] if self.chip.cores == 2 else [2, 2]
        for _ in range((self.chips // _CHIPS_A_HOST).bit_length() - 1):  # A slice grows on its shortest side.
            sides = sorted([2 * min(sides), *sorted(sides)[1:]])
        return {
            "platform": "tpu",
            "topology_name": f"{self.chip.topology}:{'x'.join(map(str, sides))}",
            "chip_config_name": "megacore" if self.chip.cores == 2 else "default",
            "chips_per_host_bounds": (2, 2, 1),
            "num_slices": self.slices,
        }

    def devices(self) -> list[Any]:
        """Devices that can be compiled for, and can run nothing."""
        return topologies.get_topology_desc(**self.topology).devices
