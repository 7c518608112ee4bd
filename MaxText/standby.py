"""How the launcher runs a program: python -m MaxText.standby FLAGS_AS_JSON (FILE | -m MODULE) ARGUMENT ...

It imports what the program will need, touches no device, and waits until it is called.
"""

import importlib
import json
import os
import sys

from .launching import hosting, imports
from .launching.program import PACKAGE, TRAINER
from .runtime.job import launcher

_POST_TRAINING = "maxtext.trainers.post_train.hooks"


def _resume_post_training_data() -> None:
    from .upstream import post_training

    post_training.resume_data(sys.modules[_POST_TRAINING])


def main() -> None:
    launcher.connect(int(os.environ.pop(launcher.VARIABLE)))
    flags, words = json.loads(sys.argv[1]), sys.argv[2:]
    ahead, is_our_trainer = json.loads(os.environ.pop(launcher.IMPORTS, "[]")), words[:2] == ["-m", TRAINER]
    if launcher.is_called():
        ahead = []
    elif is_our_trainer:
        importlib.import_module(f"{PACKAGE}.training.loop")
    else:
        imports.import_ahead(ahead)
        importlib.import_module(hosting.STAND_INS)
    if (variables := launcher.wait_for_call()) is None:
        return
    os.environ.update(variables)
    if is_our_trainer:
        hosting.run_as_main(words)
    else:
        hosting.Host(flags, ahead, {_POST_TRAINING: _resume_post_training_data}).run(words)


if __name__ == "__main__":
    main()
