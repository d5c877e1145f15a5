"""Input files that may be too many for a build to remember one by one."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from zlib import crc32

from snugbatch.core.digests import Hasher
from snugbatch.core.files import stamp
from snugbatch.storage.store import Store


class ListedFiles(ABC):
    """Files that another input lists, such as the images of an annotation file. They cost four bytes each.

    To the store they are one input, called `name`, for which each job gives one digest.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        #: Stands for them all when the workers are asked whether they can see the inputs.
        self.first_present: Path | None = None
        self._checksums, whole = array("I"), Hasher()
        for path in self.paths():
            seen = stamp(path)
            whole.update(f"{seen}\n".encode())
            self._checksums.append(crc32(seen.encode()))
            if self.first_present is None and seen != "missing":
                self.first_present = path
        self.stamp = whole.hexdigest()

    @abstractmethod
    def paths(self) -> Iterable[Path]:
        """Absolute, and in the same order each time."""

    @abstractmethod
    def differing_from(self, store: Store) -> Iterable[Path]:
        """Those whose content is no longer what an earlier store was built from."""

    def changed(self) -> Iterator[Path]:
        """Those that changed since this object was made."""
        pairs = zip(self.paths(), self._checksums, strict=False)
        return (path for path, was in pairs if crc32(stamp(path).encode()) != was)
