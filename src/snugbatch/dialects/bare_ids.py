"""Token ids with nothing between them but an EOS, as nanoGPT and OLMo keep them.

The documents are found once, and their offsets are saved: a line of JSON, padded to `_HEAD_BYTES`, and then int64s.
"""

import io
import json
import os
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.core.digests import Hasher, digest_json
from snugbatch.core.files import replacing
from snugbatch.core.problems import DataError, quote, warn
from snugbatch.core.types import Array, StrPath
from snugbatch.dialects import megatron
from snugbatch.engines.progress import Progress
from snugbatch.inputs.compression import ByteStream
from snugbatch.inputs.formats import binary_format
from snugbatch.storage.in_place import Documents, mapped_bytes, probed

_FORMAT = "snugbatch offsets"
_FORMAT_VERSION = 1
_HEAD_BYTES = 512
_IDS_AT_ONCE = 1 << 22
_NPY_MAGIC = b"\x93NUMPY"
# llm.c and its descendants put 256 int32s first, of which the first names the type and the third counts the ids.
_LLMC_TYPES, _LLMC_HEADER_BYTES = {20240520: "uint16", 20240801: "uint32"}, 1024


class BareDocuments(Documents):
    """Each ends in its EOS, but perhaps the last. In llm.c's files each starts with it, but perhaps the first."""

    def __init__(self, path: StrPath, dtype: Any, eos: int, index: StrPath | None) -> None:
        self.path, self._eos = Path(path), eos
        self._index = Path(f"{path}.offsets" if index is None else index)
        self._arguments = (self.path.absolute(), dtype, eos, self._index.absolute())
        content = mapped_bytes(self.path)
        self._eos_leads = int.from_bytes(content[:4].tobytes(), "little") in _LLMC_TYPES
        self.ids = self._ids_in(content, _integer_type(dtype))
        made_from = {"dtype": self.ids.dtype.name, "eos": eos, "probes": probed(content)}
        if (saved := self._saved(made_from)) is None:
            self._scan(made_from)
            saved = self._saved(made_from, just_written=True)
        if saved is None:
            raise DataError.at(self._index, None, "was replaced while it was made; give each file an index of its own")
        head, self._offsets = saved
        if self._eos_leads and not head.get("eos_leads"):  # Saved states count in the documents of that index.
            warn(f"{self._index} is an earlier release's, whose documents start a token late; for a new run, remove it")
        cut_by = [eos, "leads"] if head.get("eos_leads") else [eos]
        self.max_id, self.digest = head["max_id"], digest_json([head["content"], self.ids.dtype.name, *cut_by])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def bounds(self, first: int, stop: int) -> Array:
        bounds = self._offsets[first : stop + 1]
        if bounds[0] < 0 or bounds[-1] > len(self.ids) or (np.diff(bounds) <= 0).any():
            raise DataError.at(
                self._index, None, "is damaged: its offsets are out of order; remove it to have it made anew"
            )
        return bounds

    def _ids_in(self, content: Array, dtype: np.dtype[Any]) -> Array:
        head, skipped, named = content[:4096].tobytes(), 0, dtype
        if megatron.is_pair(self.path):
            raise DataError.at(self.path, None, "is one of Megatron's pair of files; open it with Tokens.from_megatron")
        if head.startswith(_NPY_MAGIC):
            np.lib.format.read_magic(file := io.BytesIO(head))
            _, by_column, named = np.lib.format.read_array_header_1_0(file)
            if by_column:
                raise DataError.at(self.path, None, "is an array in Fortran order; save it with np.ascontiguousarray")
            skipped = file.tell()
        elif (magic := int.from_bytes(head[:4], "little")) in _LLMC_TYPES:
            skipped, named = _LLMC_HEADER_BYTES, np.dtype(_LLMC_TYPES[magic])
        if named != dtype:
            raise DataError.at(self.path, None, f"its header says that it holds {named}, not {dtype}; change dtype")
        if (size := len(content[skipped:])) % dtype.itemsize:
            fix = "check dtype, or copy the file again if it is cut off"
            raise DataError.at(self.path, None, f"its {size:,} bytes are not a whole number of {dtype} ids; {fix}")
        ids = content[skipped:].view(dtype)
        if self._eos_leads and (stated := int.from_bytes(head[8:12], "little")) != len(ids):
            raise DataError.at(self.path, None, f"has {len(ids):,} ids, but its header says {stated:,}; copy it again")
        if dtype.itemsize in (2, 4) and len(ids) >= 64 and ids[1:4096:2].max() < 4 and ids[:4096:2].max() > 32:
            warn(
                f"{self.path}: every second id is near 0, as if the file held ids twice as wide as {dtype}; check dtype"
            )
        return ids

    def _saved(self, made_from: dict[str, Any], *, just_written: bool = False) -> tuple[dict[str, Any], Array] | None:
        """The index's head and offsets, unless it is missing or of other content."""
        if not self._index.exists():
            return None
        content, head = mapped_bytes(self._index), {}
        with suppress(ValueError, TypeError):
            head = dict(json.loads(content[:_HEAD_BYTES].tobytes()))
        if head.get("format") != _FORMAT:
            raise DataError.at(self._index, None, "is not a file of offsets, and would be replaced; name another index")
        if head.get("format_version") != _FORMAT_VERSION:
            raise DataError.at(self._index, None, "is of a later format version; upgrade snugbatch, or remove it")
        is_older = not just_written and self._index.stat().st_mtime_ns < self.path.stat().st_mtime_ns
        if is_older or head.get("made_from") != made_from or len(content) != head.get("bytes"):
            return None
        return head, content[_HEAD_BYTES:].view("<i8")

    def _scan(self, made_from: dict[str, Any]) -> None:
        hasher, max_id, end = Hasher(), 0, 0
        try:
            self._index.parent.mkdir(parents=True, exist_ok=True)
            with (
                replacing(self._index) as file,
                Progress(f"finding documents in {self.path.name}", self.ids.nbytes) as bar,
            ):
                file.write(bytes(_HEAD_BYTES + 8))
                for start in range(0, len(self.ids), _IDS_AT_ONCE):
                    ids = self.ids[start : start + _IDS_AT_ONCE]
                    if ids.dtype.kind == "i" and ids.min() < 0:
                        message = f"id number {start + ids.argmin():,} is {ids.min()}, which is negative; check dtype"
                        raise DataError.at(self.path, None, message)
                    ends = np.flatnonzero(ids == self._eos) + (start + (not self._eos_leads))
                    file.write(ends[ends > 0].data)
                    hasher.update(ids)
                    max_id, end = max(max_id, int(ids.max())), int(ends.max(initial=end))
                    bar.advance(ids.nbytes)
                if not end and self.ids[:1].tolist() != [self._eos]:
                    message = f"has no EOS: none of its {len(self.ids):,} ids is {self._eos}; check eos and dtype"
                    raise DataError.at(self.path, None, message)
                if end < len(self.ids):
                    file.write(len(self.ids).to_bytes(8, "little"))
                found = {"made_from": made_from, "content": hasher.hexdigest(), "max_id": max_id, "bytes": file.tell()}
                found["eos_leads"] = self._eos_leads
                head = json.dumps({"format": _FORMAT, "format_version": _FORMAT_VERSION, **found})
                file.seek(0)
                file.write(head.ljust(_HEAD_BYTES - 1).encode() + b"\n")
        except OSError as error:
            message = f"cannot save the documents' offsets here ({error.strerror}); name another place with index="
            raise OSError(error.errno, message, str(self._index)) from None


def _integer_type(dtype: Any) -> np.dtype[Any]:
    with suppress(TypeError, ValueError, SyntaxError):
        if np.dtype(dtype).kind in "iu" and np.dtype(dtype).isnative:
            checked: np.dtype[Any] = np.dtype(dtype)
            return checked
    raise ValueError(f"dtype must be an integer type such as 'uint16' or 'uint32', not {quote(dtype)}")


def refuse_as_inputs(inputs: Any) -> None:
    """For a build that is given token files, or a folder of nothing else: they need no build."""
    given = inputs if isinstance(inputs, list | tuple) else [inputs]
    for path in map(Path, takewhile(lambda one: isinstance(one, str | os.PathLike) and os.path.lexists(one), given)):
        suffixes = (".bin", ".idx", ".npy", ".offsets")
        with suppress(OSError):  # The build says what is wrong with a path.
            alone = path.is_dir() and all(file.suffix in suffixes for file in path.iterdir())
            for file in sorted(path.iterdir()) if alone else [path] * (path.suffix in suffixes):
                if megatron.is_pair(file):
                    index = quote(str(megatron.pair_at(file)[1]))
                    fix = f"open it with sb.Tokens.from_megatron({index}), or give its .idx to plan, show or check"
                    raise DataError.at(file, None, f"is one of Megatron's token files, which need no build; {fix}")
                if file.suffix in (".bin", ".npy") and file.is_file() and _is_binary(file):
                    fix = f"open it with sb.Tokens.from_bin({quote(str(file))}, dtype='uint16', eos=...)"
                    raise DataError.at(file, None, f"is binary, not records; bare token ids need no build: {fix}")


def _is_binary(path: Path) -> bool:
    """InternLM's `.bin` is JSON Lines."""
    if Path(f"{path}.meta").exists() or binary_format(stream := ByteStream(path)):
        return False
    head = stream.start
    text = head.decode(json.detect_encoding(head), errors="replace").lstrip()
    return not text.startswith(("{", "[")) and min(head, default=9) < 9
