"""Converts a corpus to ArrayRecord, which needs no scan, index or copy before training.

    python -m MaxText.data.convert 'c4/*.json.gz' c4_records

It takes what the trainer does, and TFRecord files of tf.Example. Each file becomes one in OUT. A second call
skips those that are done, so it may be interrupted. OUT may hold no ArrayRecord file of another origin.
"""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from ..runtime.errors import UsageError, listing
from ..runtime.log import log_to_console, logger
from ..runtime.storage import DiskLocation, Location, locate
from .formats import Column, RecordFile, arrayrecord, detection, lines, parquet, tfrecord

_SUFFIX = ".array_record"
_NOTES = ".converted_from"  # A folder in OUT, with a note of how each file was made.


def convert(pattern: str, out: str, column: Column, file_type: str = "auto") -> None:
    """Writes an ArrayRecord file of tf.Example in the folder `out` for each file that `pattern` matches.

    Raises:
        UsageError: no file matches, `out` is not in the file system or holds other data, or a file cannot
            be read.
    """
    folder, files = locate(out), locate(pattern).glob()
    if not isinstance(folder, DiskLocation):
        raise UsageError(f"{folder} is not in the file system. Convert to a disk or a mounted bucket.")
    if not files:
        raise UsageError(f"No file matches {locate(pattern)}.")
    top = os.path.commonpath([file.parent.path for file in files])
    names = {f"{os.path.relpath(file.path, top)}{_SUFFIX}": file for file in files}
    if others := sorted(name for name in folder.files() if name.endswith(_SUFFIX) and name not in names):
        raise UsageError(
            f"{folder} holds files that {locate(pattern)} does not give, and they would be trained on too. "
            f"Choose another folder, or delete them:{listing(others)}"
        )
    for name, file in names.items():
        _convert_file(file, folder / name, folder / _NOTES / f"{name}.note", column, file_type)
    logger.info("Train on grain_train_files='%s'.", folder / f"**/*{_SUFFIX}")


def _convert_file(
    file: Location, target: DiskLocation, note: Location, column: Column, file_type: str
) -> None:
    """A target for which the note does not vouch is made again, and compared."""
    source = (str(file), file.version(), column, file_type)

    def facts() -> bytes:
        return repr((source, target.version())).encode()

    with contextlib.suppress(FileNotFoundError):
        if note.read_bytes() == facts():
            logger.info("%s is done, and is left as it is.", target)
            return
    try:
        with file.open() as stored, lines.naming_damage(file):
            count = arrayrecord.write(target, _examples(file, stored, column, file_type))
    except arrayrecord.HoldsOtherData:
        raise UsageError(
            f"{target} is not what {file} gives now: it was made from other data, or with other options. "
            "Choose another folder, or delete it."
        ) from None
    note.write_bytes(facts())
    logger.info("%s: %s records.", target, f"{count:,}")


def _examples(location: Location, stored: BinaryIO, column: Column, file_type: str) -> Iterator[bytes]:
    text = lines.Text(stored)
    if tfrecord.begins(text.head):
        return tfrecord.read(RecordFile(str(location), column, "", "tfrecord"), text.unpacked)
    stored.seek(0)
    file = RecordFile(str(location), column, "", detection.detect(stored, location, file_type))
    if file.format == "arrayrecord":
        raise UsageError(f"{location} is an ArrayRecord file already.")
    is_table = file.format == "parquet"
    records = parquet.Table(file, stored).scan() if is_table else lines.scan(file, lines.Text(stored))
    return (arrayrecord.example(column, record.payload) for record in records)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m MaxText.data.convert", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("pattern", metavar="PATTERN", help="a file, or a glob in quotes")
    parser.add_argument("out", metavar="OUT", help="a folder")
    parser.add_argument("--column", default="text", help="as train_data_columns (default: text)")
    parser.add_argument("--token-ids", action="store_true", help="as tokenize_train_data=false")
    parser.add_argument(
        "--type", default="auto", choices=["auto", "text", "jsonl"], help="as grain_file_type"
    )
    options = parser.parse_args(argv)
    log_to_console()
    try:
        convert(options.pattern, options.out, Column(options.column, options.token_ids), options.type)
    except (UsageError, OSError) as error:
        logger.error("%s", error)
        return UsageError.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
