"""Runs a program, as the words after `python` would, and kills it as soon as its third save is committed."""

import itertools
import os
import signal
import sys

from MaxText.launching.hosting import run_as_main
from MaxText.runtime.job import launcher

saves = itertools.count(1)
launcher.note_saved = lambda *_: next(saves) == 3 and os.kill(os.getpid(), signal.SIGKILL)
run_as_main(sys.argv[1:])
