"""Megatron's token files: `NAME.bin` has the ids end to end, and `NAME.idx` says where each sequence lies.

The index is little-endian and unaligned. After its header come each sequence's length, each one's start in bytes, and
each document's first sequence. A multimodal index has a byte more for each sequence.
"""

import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from snugbatch.core.digests import digest_json
from snugbatch.core.exporting import exported_file, refuse_existing
from snugbatch.core.problems import DataError
from snugbatch.core.ragged import offsets_of
from snugbatch.core.types import Array, StrPath
from snugbatch.storage.in_place import Documents, mapped_bytes, probed

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
_VERSION = 1
_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float64", 7: "float32", 8: "uint16"}
_NARROW_BELOW = 65_500
_AGAIN = "copy both files again, or make them anew"


def pair_at(path: StrPath) -> tuple[Path, Path]:
    """The `.bin` and the `.idx`, from the name of either or from what they start with."""
    given = Path(path)
    named = given.suffix in (".bin", ".idx") and not Path(f"{given}.idx").exists()
    prefix = given.with_suffix("") if named else given
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


def is_pair(path: StrPath) -> bool:
    """Whether that is one of such a pair of files."""
    if Path(path).suffix not in (".bin", ".idx") or not (index := pair_at(path)[1]).is_file():
        return False
    with index.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class MegatronDocuments(Documents):
    """A document may be several sequences, which lie in a row."""

    def __init__(self, path: StrPath) -> None:
        self._ids_path, self.path = pair_at(path)
        self._absolute_path = self.path.absolute()
        index = mapped_bytes(self.path)
        dtype, sequences, marks = self._header(index)
        self._lengths = np.frombuffer(index, "<i4", sequences, _HEADER.size)
        self._starts = np.frombuffer(index, "<i8", sequences, _HEADER.size + 4 * sequences)
        self._firsts = np.frombuffer(index, "<i8", marks, _HEADER.size + 12 * sequences)
        if not marks or self._firsts[0] != 0 or self._firsts[-1] != sequences:
            self._refuse(f"its documents do not cover its {sequences:,} sequences, as if the last was never ended")

        content = mapped_bytes(self._ids_path)
        end = int(self._starts[-1]) + int(self._lengths[-1]) * dtype.itemsize if sequences else 0
        if end != len(content):
            place = "points outside" if end > len(content) else "does not reach the end of"
            self._refuse(
                f"it {place} {self._ids_path.name}: it ends at byte {end:,}, and that file has {len(content):,}"
            )
        if len(content) % dtype.itemsize:
            self._refuse(f"the {len(content):,} bytes of {self._ids_path.name} are not a whole number of {dtype} ids")
        self.ids, self.digest = content.view(dtype), digest_json([probed(index), probed(content)])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._absolute_path,)

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def bounds(self, first: int, stop: int) -> Array:
        firsts, width = self._firsts[first : stop + 1].astype(np.int64), self.ids.itemsize
        low, high = int(firsts[0]), int(firsts[-1])
        if low < 0 or high > len(self._starts) or (np.diff(firsts) < 0).any():
            self._refuse(f"the sequences of documents {first:,} to {stop - 1:,} are out of order")
        # With the start of the next sequence, or the end of the file, as the last.
        starts = np.append(self._starts[low:high], self._starts[high] if high < len(self._starts) else self.ids.nbytes)
        if len(outside := np.flatnonzero((starts < 0) | (starts > self.ids.nbytes) | (starts % width != 0))):
            number, start = low + outside[0], starts[outside[0]]
            self._refuse(f"sequence {number:,} points outside the ids of {self._ids_path.name}, at byte {start:,}")
        lengths = self._lengths[low:high].astype(np.int64)
        if len(apart := np.flatnonzero((lengths < 0) | (np.diff(starts) != lengths * width))):
            number, length = low + apart[0], lengths[apart[0]]
            self._refuse(f"sequence {number:,}, of length {length:,}, does not end where the next starts")
        if not first and starts[0]:
            self._refuse(f"its first sequence starts at byte {starts[0]:,}, not 0")
        bounds: Array = starts[firsts - low] // width
        return bounds

    def _header(self, index: Array) -> tuple[np.dtype[Any], int, int]:
        if not MAGIC.startswith(index[: len(MAGIC)].tobytes()):
            fix = "for a file of bare ids use Tokens.from_bin"
            raise DataError.at(self.path, None, f"is not a Megatron index, which starts with MMIDIDX; {fix}")
        if len(index) < _HEADER.size:
            self._refuse(f"it is cut off within its header, after {len(index)} bytes")
        _, version, code, sequences, marks = _HEADER.unpack_from(index.data)
        if version != _VERSION:
            raise DataError.at(self.path, None, f"has the unknown version {version}; only {_VERSION} can be read")
        if code not in _TYPES or "float" in _TYPES[code]:
            held = f"{_TYPES[code]} numbers" if code in _TYPES else f"the unknown type {code}"
            raise DataError.at(self.path, None, f"holds {held}, but token ids are integers; check the path")
        size = _HEADER.size + 12 * sequences + 8 * marks
        if len(index) not in (size, size + sequences):
            fault = "cut off" if len(index) < size else "too long"
            self._refuse(f"it is {fault}: its header asks for {size:,} bytes, and it has {len(index):,}")
        return np.dtype(_TYPES[code]), sequences, marks

    def _refuse(self, cause: str) -> NoReturn:
        raise DataError.at(self.path, None, f"is damaged: {cause}; {_AGAIN}")


def export(runs: Iterable[Array], lengths: Array, max_id: int, out: Path, *, overwrite: bool) -> None:
    """One sequence for each document, whose ids come end to end in `runs`. The index is written last."""
    ids_path, index_path = pair_at(out)
    if max(max_id, int(lengths.max(initial=0))) >= 2**31:
        raise ValueError("Megatron's files hold ids and lengths below 2**31, and this store has larger ones")
    for path in (ids_path, index_path):
        refuse_existing(path, overwrite=overwrite)
    code = 8 if max_id < _NARROW_BELOW else 4
    dtype = np.dtype(_TYPES[code])
    with exported_file(index_path, overwrite=overwrite) as index:
        index.write(_HEADER.pack(MAGIC, _VERSION, code, len(lengths), len(lengths) + 1))
        index.write(lengths.astype("<i4").data)
        index.write((offsets_of(lengths)[:-1] * dtype.itemsize).data)
        index.write(np.arange(len(lengths) + 1, dtype="<i8").data)
        with exported_file(ids_path, overwrite=overwrite) as file:
            file.writelines(ids.astype(dtype).data for ids in runs)
            index_path.unlink(missing_ok=True)  # An earlier index must never stand beside the new ids.
