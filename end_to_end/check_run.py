"""Checks what a launch script is to run: a program, or a config and its overrides.

For another machine it writes `run.sh PYTHON MAX_RESTARTS FOLDER`, and beside it either `run.yml`, or
`program/`, which must be in FOLDER by then.
"""

import argparse
import os
import pathlib
import shlex
import shutil
import sys

import yaml

from MaxText import pyconfig
from MaxText.launching import program
from MaxText.pyconfig.sources import gather
from MaxText.runtime.errors import UsageError

_NOT_SHIPPED = (".*", "__pycache__")


def write_for_remote(arguments: list[str], config: pyconfig.Config, file: pathlib.Path) -> None:
    """Writes every setting that is not a default, whether from a file, an argument or an M_ variable."""
    settings = gather(arguments, os.environ)
    folder = (
        settings["checkpoint_dir"] if settings["checkpoint_dir"].text else settings["base_output_directory"]
    )
    if config.enable_checkpointing and not folder.text.startswith(("gs://", "s3://", "/", "file://")):
        raise UsageError(
            f"{folder} would be on each worker's own disk, and be lost with it. "
            "Use a gs:// or s3:// bucket, or the absolute path of a mount that all workers share."
        )
    for output in (settings["metrics_file"], settings["tensorboard_dir"]):
        if output.text and not output.text.startswith(("gs://", "s3://", "/", "file://", "~")):
            raise UsageError(f"{output} would lie beside the shipped code, which each launch replaces.")
    texts = {key: setting.text for key, setting in settings.items() if not setting.is_default}
    file.write_text(yaml.safe_dump(texts, width=sys.maxsize), encoding="utf-8")


def stage_program(chosen: program.Program, code: pathlib.Path | None, folder: pathlib.Path) -> list[str]:
    """Copies `code`, or else the program's one file. Returns the words that name the program there."""
    target = list(chosen.target)
    if target[0] != "-m":
        file = pathlib.Path(target[0]).parent.resolve() / pathlib.Path(target[0]).name
        if not file.is_relative_to(root := code.resolve() if code else file.parent):
            raise UsageError(f"{target[0]} is not inside --code {code}, so it would not be shipped.")
        target = [f"./{file.relative_to(root)}"]
    folder.mkdir()
    if code:
        shutil.copytree(code, folder, ignore=shutil.ignore_patterns(*_NOT_SHIPPED), dirs_exist_ok=True)
    if target[0] != "-m":
        (folder / target[0]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(chosen.target[0], folder / target[0])
    interpreter = "python" if chosen.python[0] == sys.executable else chosen.python[0]
    return [interpreter, *chosen.python[1:], *target]


def check(options: argparse.Namespace) -> None:
    chosen, folder = program.parse(options.arguments, options.set), options.for_remote
    if options.code and (chosen.is_our_trainer or not os.path.isdir(options.code)):
        raise UsageError("--code takes a folder, and is for a program of your own.")
    config = pyconfig.initialize(chosen.arguments) if chosen.is_our_trainer else None
    if not folder:
        return
    if config:
        write_for_remote(list(chosen.arguments), config, folder / "run.yml")
        lines, words = [], ["--", "run.yml"]
    else:
        target = stage_program(
            chosen, pathlib.Path(options.code) if options.code else None, folder / "program"
        )
        lines = ["export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}", 'cd "$3" || exit 2']
        words = [*(f"--set={each}" for each in options.set), "--", *target, *chosen.arguments]
    lines.append(f'exec "$1" -m MaxText.launch --max-restarts "$2" {shlex.join(words)}\n')
    (folder / "run.sh").write_bytes(os.fsencode("\n".join(lines)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--for-remote", type=pathlib.Path, metavar="FOLDER")
    parser.add_argument("--code", default="")
    parser.add_argument("--set", action="append", default=[])
    end = sys.argv.index("--")
    try:
        check(parser.parse_args(sys.argv[1:end], argparse.Namespace(arguments=sys.argv[end + 1 :])))
    except (UsageError, OSError) as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return UsageError.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
