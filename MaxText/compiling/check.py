"""Compiles or lowers one config's programs for one target, and prints their memory against the chip's."""

import dataclasses

import jax

from ..checkpointing.saving.off_device import DEVICE_HEADROOM
from ..pyconfig import Config
from ..runtime.errors import UsageError
from ..runtime.job.mesh import name_axes
from .programs import TRAINING, Meshes, device_bytes, programs
from .targets import Target

_KERNELS = {"tpu_custom_call": "splash attention", "__cudnn$fmha": "cuDNN attention"}


def check(config: Config, target: Target, compiling: bool) -> bool:
    """Returns whether all fit. Without `compiling`, only the state's share of the memory is known.

    Raises:
        UsageError: the config cannot run on this target, or the target's compiler is missing.
    """
    if compiling and not target.has_compiler:
        raise UsageError(
            f"The compiler for {target.name} is missing. Use `make compile-check`, or --lower-only."
        )
    if not compiling and target.chip.platform == "cuda":  # Even to lower cuDNN's attention takes cuDNN.
        config = dataclasses.replace(config, attention="dot_product")
    meshes = Meshes.to_compile(config, target) if compiling else Meshes.to_lower(config, target)
    print(f"  {'compiled' if compiling else 'lowered only'}; mesh {name_axes(meshes.training)}", flush=True)

    def report(name: str, nbytes: float, note: str = "", share: float = 1) -> bool:
        limit = share * target.nbytes
        fits = nbytes <= limit
        amount = f"{'' if compiling else 'at least '}{nbytes / 2**30:6.2f} of {limit / 2**30:.2f} GiB"
        print(f"  {name:<32}{amount}  {'' if fits else 'DOES NOT FIT  '}{note}".rstrip(), flush=True)
        return fits

    verdicts = []
    for program in programs(config, meshes):
        lowered = program.function.trace(*program.arguments).lower(lowering_platforms=(target.chip.platform,))
        text = lowered.as_text()
        kernel = next((name for call, name in _KERNELS.items() if call in text), "")
        try:
            nbytes = device_bytes(program.beside) + (
                _compiled_bytes(lowered) if compiling else device_bytes(program.held)
            )
        except jax.errors.JaxRuntimeError as error:  # The TPU compiler refuses a program that does not fit.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            print(f"  {program.name:<32}DOES NOT FIT  {str(error).splitlines()[0]}", flush=True)
            verdicts.append(False)
            continue
        verdicts.append(report(program.name, nbytes, kernel))
        if program.name == TRAINING:  # A snapshot is a copy of the state, at most, and runs no program.
            wanted = config.checkpoint_device_snapshot
            note = "" if wanted else "checkpoint_device_snapshot is off"
            both = nbytes + device_bytes(program.held)
            fits = report("the same with a device snapshot", both, note, DEVICE_HEADROOM)
            verdicts.append(fits or not wanted)
    return all(verdicts)


def _compiled_bytes(lowered: jax.stages.Lowered) -> int:
    memory = lowered.compile().memory_analysis()
    assert memory
    return (
        memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        - memory.alias_size_in_bytes
        + memory.temp_size_in_bytes
        + memory.generated_code_size_in_bytes
    )
