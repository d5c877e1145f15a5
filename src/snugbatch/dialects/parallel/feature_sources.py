"""Where features come from: an HDF5 file, a folder of `.npy` files, or a mapping."""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from snugbatch.core.extras import require
from snugbatch.core.problems import DataError, quote
from snugbatch.inputs.files import InputFile, find_inputs, locate, portable_name
from snugbatch.inputs.folders import walk

#: Gives a key's features: an array, or something with its `shape` and `dtype` that `np.array` can read.
Reader: TypeAlias = Callable[[str], Any]
#: What a `Reader`, or reading what it gives, raises for features that are damaged or are no array.
UNREADABLE = (OSError, ValueError, TypeError, KeyError, RuntimeError, EOFError, AttributeError)

_IN_MEMORY = InputFile(None, "<features>")


class FeatureSource(ABC):
    #: For messages, which stores keep: so no path.
    label: str

    @property
    @abstractmethod
    def files(self) -> Sequence[InputFile]: ...

    @abstractmethod
    def keys(self) -> Collection[str]: ...

    @abstractmethod
    def opened(self) -> AbstractContextManager[Reader]: ...

    @abstractmethod
    def only(self, keys: Sequence[str]) -> "FeatureSource":
        """What a worker needs to read these keys. It pickles."""

    def file_of(self, key: str) -> InputFile:
        return self.files[0]


def open_features(features: Any) -> FeatureSource:
    if isinstance(features, Mapping):
        return _Mapped(features, {str(key): key for key in features})
    if isinstance(features, list | tuple):
        return open_features(dict(enumerate(features)))
    if not isinstance(features, str | os.PathLike):
        raise TypeError(f"features must be an HDF5 file, a folder of .npy files or a mapping, not {quote(features)}")
    path = locate("", os.path.expanduser(features)).absolute()  # noqa: PTH111 - leaves an unknown user's name as it is
    if path.is_dir():
        return _Folder.at(path)
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(features))
    return _Hdf5(find_inputs(path)[0])


@dataclass
class _Hdf5(FeatureSource):
    """Open only while it is read, so no handle is ever forked or pickled."""

    file: InputFile

    def __post_init__(self) -> None:
        self.label = self.file.name

    @property
    def files(self) -> Sequence[InputFile]:
        return [self.file]

    def keys(self) -> Collection[str]:
        with self._open() as file:
            return [key for key in file if isinstance(key, str)]

    @contextmanager
    def opened(self) -> Iterator[Reader]:
        with self._open() as file:
            yield file.__getitem__

    def only(self, keys: Sequence[str]) -> FeatureSource:
        return self

    def _open(self) -> Any:
        h5py = require("h5py", extra="hdf5", purpose="Reading features from HDF5")
        try:
            return h5py.File(self.file.path, "r")
        except OSError as error:
            fix = "give a whole HDF5 file that nothing is writing, or a folder of .npy files"
            raise DataError.at(str(self.file.path), None, f"cannot be read as HDF5 ({error}); {fix}") from None


@dataclass
class _Folder(FeatureSource):
    by_key: dict[str, InputFile]
    label = "the folder of features"

    @classmethod
    def at(cls, folder: Path) -> "_Folder":
        names = {
            path: portable_name(path.relative_to(folder)) for path in walk(folder) if path.suffix.lower() == ".npy"
        }
        if not names:
            raise DataError.at(folder, None, "this folder has no .npy file; save the features of key 7 as 7.npy in it")
        return cls(
            {name.removesuffix(path.suffix): InputFile(path, f"features/{name}") for path, name in names.items()}
        )

    @property
    def files(self) -> Sequence[InputFile]:
        return list(self.by_key.values())

    def keys(self) -> Collection[str]:
        return self.by_key.keys()

    def opened(self) -> AbstractContextManager[Reader]:
        return nullcontext(lambda key: np.lib.format.open_memmap(str(self.by_key[key].path), mode="r"))

    def only(self, keys: Sequence[str]) -> FeatureSource:
        return _Folder({key: self.by_key[key] for key in keys})

    def file_of(self, key: str) -> InputFile:
        return self.by_key[key]


@dataclass
class _Mapped(FeatureSource):
    """Values are fetched as they are needed, so a mapping that makes them on demand need not fit in memory."""

    mapping: Mapping[Any, Any]
    own_keys: dict[str, Any]
    label = "the mapping of features"

    @property
    def files(self) -> Sequence[InputFile]:
        return [_IN_MEMORY]

    def keys(self) -> Collection[str]:
        return self.own_keys.keys()

    def opened(self) -> AbstractContextManager[Reader]:
        return nullcontext(self._value)

    def only(self, keys: Sequence[str]) -> FeatureSource:
        return open_features({key: np.asarray(self._value(key)) for key in keys})

    def _value(self, key: str) -> Any:
        value = self.mapping[self.own_keys[key]]
        return value if isinstance(getattr(value, "dtype", None), np.dtype) else np.asarray(value)
