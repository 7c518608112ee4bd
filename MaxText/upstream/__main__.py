"""Runs Google's MaxText trainer on our checkpoints: python -m MaxText.upstream CONFIG.yml key=value ...

The arguments are those of `python -m maxtext.trainers.pre_train.train`, and our checkpoint flags may be among
them. Each of the two commands resumes the other's run. See docs/from_maxtext.md.
"""

import sys

from ..runtime.errors import UsageError
from ..runtime.log import logger
from . import flags, interface, replacements


def main() -> int:
    if sys.argv[1:2] in ([], ["-h"], ["--help"]):
        print(__doc__)
        return 0 if sys.argv[1:] else UsageError.exit_status
    try:
        flags.refuse_pathways_backend()
        theirs = interface.import_maxtext()
    except UsageError as error:
        logger.error("%s", error)
        return error.exit_status
    replacements.install(theirs)
    return theirs.train.app.run(theirs.train.main)


if __name__ == "__main__":
    sys.exit(main())
