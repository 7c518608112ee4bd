"""What the backends for buckets have in common.

`path` is BUCKET/NAME, and folders exist through their files.
"""

from typing import ClassVar, Self

from ..errors import UsageError
from ..log import logger
from .location import Capabilities, Location


class BucketLocation(Location):
    scheme: ClassVar[str]
    capabilities = Capabilities(
        file_system=False,
        reads_in_place=False,
        writes_in_place=False,
        chunk_bytes=8 * 2**20,
        file_bytes=16 * 2**20,
        read_streams=64,  # a bucket limits each stream
        write_streams=64,
    )

    @classmethod
    def parse(cls, text: str) -> Self:
        path = "/".join(part for part in text.partition(":")[2].split("/") if part)
        if not path or {".", ".."} & set(path.split("/")):
            raise UsageError(f"{text} is not a place in a bucket; write {cls.scheme}://BUCKET/FOLDER.")
        if "@" in path.partition("/")[0] or ":" in path.partition("/")[0]:
            raise UsageError(
                f"{text} names no bucket; write {cls.scheme}://BUCKET/FOLDER. Credentials and the server's "
                "address come from the environment."
            )
        return cls(path)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path}"

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def key(self) -> str:
        return self.path.partition("/")[2]

    def remove(self) -> None:
        self.remove_files(names) if (names := self.files()) else self.remove_file()

    def _warn_of_versions(self) -> None:
        logger.warning(
            "%s keeps old versions of its files, so deleting a step frees nothing until a lifecycle rule "
            "removes them.",
            type(self)(self.bucket),
        )
