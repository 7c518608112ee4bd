"""Checks a config and its overrides for the launch scripts, and can fold them into one file."""

import argparse
import os
import pathlib
import sys

import yaml

from MaxText import pyconfig
from MaxText.pyconfig.sources import gather
from MaxText.runtime.errors import UsageError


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--for-remote", type=pathlib.Path, metavar="FILE")
    parser.add_argument("arguments", nargs="+")
    options = parser.parse_args()
    try:
        config = pyconfig.initialize(options.arguments)
        if options.for_remote:
            write_for_remote(options.arguments, config, options.for_remote)
    except UsageError as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
