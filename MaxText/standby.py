"""How the launcher runs a trainer: python -m MaxText.standby MODULE ARGUMENT ...

It imports what the trainer needs, touches no device, and waits until it is called. Then it runs MODULE.
"""

import importlib
import os
import runpy
import sys

from .runtime.job import launcher

_SLOW_IMPORTS = (".training.job", ".training.loop")


def main() -> None:
    launcher.connect(int(os.environ.pop(launcher.VARIABLE)))
    if not launcher.is_called():
        for name in _SLOW_IMPORTS:
            importlib.import_module(name, __package__)
    if (variables := launcher.wait_for_call()) is None:
        return
    os.environ.update(variables)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
