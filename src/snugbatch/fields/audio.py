"""Sound, kept as samples at the training rate so that an epoch decodes nothing."""

import io
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, final

import numpy as np

from snugbatch.core import limits
from snugbatch.core.checks import whole_number
from snugbatch.core.hashing import hash_content
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.core.types import Array
from snugbatch.fields.base import Columns, Field
from snugbatch.fields.packed import PackedReader
from snugbatch.fields.readers import FieldReader, Preview
from snugbatch.inputs.records import folded
from snugbatch.inputs.sound import SLACK_SECONDS, Clip, clip_of, read_clip
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.inputs.blocks import Block, Values

# Hugging Face's datasets, NeMo's manifests, Hugging Face's audio folders, and the members of a tar.
_USUAL_KEYS = ("audio", "audio_filepath", "file_name", "wav", "flac", "mp3", "ogg", "opus")
_USUAL_SECONDS = 15
_LOUDEST = 100  # Mixing may pass 1, but only samples on the scale of whole numbers come this far.
_SHORTENED = (
    "{first}, so the rest is left out, as in {n record} in all; correct the durations, or give an offset of 0 if that"
    " is meant"
)
_SILENT = "{first} is pure silence, as in {n record} in all; remove it if a slip"
_LOUD = "{first}, as in {n record} in all, but models expect sound from -1 to 1; divide 16-bit samples by 32,768"
_BARS, _BAR_COUNT = "▁▂▃▄▅▆▇█", 48
_FULL_SCALE = np.float32(2**15)


class _Stretch(NamedTuple):
    """A recording, and what its record says beside it."""

    source: Any
    offset: Any = None
    duration: Any = None


@final
class Audio(Field):
    """A WAV, FLAC, Ogg or MP3 file, by its path or its bytes, or Hugging Face's struct. It is copied into the store.

    The record's `offset` and `duration`, in seconds, cut a path. Channels are averaged, and the rate is brought to
    `sample_rate`. Its size is its number of samples, a cap on it may be a time such as "30s", and a batch has float32
    `[B, T]`, padded with zeros. The key "audio" also finds `audio_filepath`, `file_name`, or a tar's sound file.
    """

    takes_paths = True
    subject_rank = 2

    def __init__(self, key: str | None = None, *, sample_rate: int = 16_000) -> None:
        super().__init__(key)
        self.sample_rate = whole_number("sample_rate", sample_rate, maximum=limits.MAX_SAMPLE_RATE)

    def encode(self, value: Any) -> Array:
        """Decoded samples as they are stored: in 16 bits wherever that holds them exactly."""
        samples = np.asarray(value, np.float32)
        levels = np.clip(samples, -1, 1 - 1 / _FULL_SCALE) * _FULL_SCALE
        whole: Array = levels.astype(np.int16)
        return whole if np.array_equal(whole / _FULL_SCALE, samples) else samples

    def size(self, stored: Any) -> int:
        return len(stored)

    def decode(self, stored: Any) -> Array:
        samples: Array = self.collate([stored], len(stored))[0]
        return samples

    def collate(self, values: Sequence[Any], size: int | None) -> Array:
        block = np.empty((len(values), size or 0), np.float32)
        for row, stored in zip(block, values, strict=True):
            own, row[len(stored) :] = row[: len(stored)], 0
            own[:] = stored
            if stored.dtype == np.int16:
                own *= 1 / _FULL_SCALE
        return block

    def values_in(self, block: "Block", *, is_alone: bool) -> "Values":
        keys = _USUAL_KEYS if self.key == "audio" else (str(self.key), folded(str(self.key)))
        stretches: list[Any] = [None] * len(block)
        for row, record in block.rows():
            source = record.take(*keys) if record.fields is record.value or not is_alone else record.value
            if source is not None:
                is_cut = isinstance(source.get("path") if _is_path_struct(source) else source, str)
                stretches[row] = _Stretch(source, *(record.take(key) for key in ("offset", "duration") if is_cut))
            elif self.key == "audio":
                stretches[row] = BadRecordError(
                    f"there is no sound under {', '.join(keys)}; add it, or name another key"
                )
        return stretches

    def linked_bytes(self, value: Any) -> float:
        """As a FLAC file, with about a byte for each sample."""
        with suppress(ValueError):
            if isinstance(value, _Stretch) and isinstance(_source(value.source), str):
                return self.sample_rate * (_seconds("duration", value.duration) or _USUAL_SECONDS)
        return 0

    def encode_block(self, values: "Values", block: "Block") -> Columns:
        """The subject is the whole recording, so that all its cuts agree."""
        subjects = np.zeros(len(block), np.uint64)

        def encode(stretch: _Stretch, row: int) -> Array:
            clip, subjects[row] = self._decoded(stretch, block, row)
            return self.encode(clip.samples)

        return {**self._packed_columns(values, block, encode), "subject": subjects}

    @classmethod
    def open(cls, stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
        return AudioReader(cls(stored.key, **stored.options), stored, table)

    def _decoded(self, stretch: _Stretch, block: "Block", row: int) -> tuple[Clip, int]:
        """The clip, and the hash of its recording."""
        source = _source(stretch.source)
        called = quote(source) if isinstance(source, str) else "the clip"
        offset, duration = _seconds("offset", stretch.offset), _seconds("duration", stretch.duration)
        link = block.link(row, source) if isinstance(source, str) else None
        try:
            if link is not None:
                with open(link.path, "rb") as file:  # noqa: PTH123
                    clip, recording = read_clip(file, self.sample_rate, offset, duration), link.hash or 0
            elif isinstance(source, Mapping):
                frames = _frames(source["array"])
                clip = clip_of(frames, _rate(source.get("sampling_rate")), self.sample_rate)
                recording = hash_content(frames.tobytes())
            else:
                assert isinstance(source, bytes)
                clip, recording = read_clip(io.BytesIO(source), self.sample_rate), hash_content(source)
        except ValueError as error:
            raise ValueError(f"{called} {error}") from None
        except OSError as error:
            raise ValueError(f"{called} cannot be read ({error.strerror}); mend it, or remove the record") from None
        if offset is None and len(clip.samples) / self.sample_rate < clip.source_seconds - SLACK_SECONDS:
            block.doubt(
                [row], _SHORTENED, f"{called} lasts {clip.source_seconds:.2f} s, and its duration is {duration}"
            )
        if not clip.samples.any():
            block.doubt([row], _SILENT, called)
        elif (peak := clip.samples.max()) > _LOUDEST:
            block.doubt([row], _LOUD, f"{called} reaches {peak:,.0f}")
        channels = "mono" if clip.source_channels == 1 else f"{clip.source_channels} channels"
        block.tally(f"{self._name} made from", f"{clip.source_rate} Hz {channels}", row)
        return clip, recording


class AudioReader(PackedReader):
    sample_rate: int

    def __init__(self, field: Audio, stored: StoredField, table: Table) -> None:
        super().__init__(field, stored, table)
        self.sample_rate = self.join_key = field.sample_rate
        self._sources = dict(sorted(stored.store.manifest.notes.get(f"{self.name} made from", {}).items()))

    def groups(self) -> None:
        return None

    def traits(self) -> dict[str, object]:
        return {f"sample rate of {self.name}": self.sample_rate}

    def read(self, batch: BatchPlan) -> list[Array]:
        """As they are stored: `pad` converts them on their way into the batch."""
        entries = zip(batch.indices.tolist(), batch.lengths.ravel().tolist(), strict=True)
        return [self.stored(index)[:length] for index, length in entries]

    def exported(self, index: int) -> dict[str, Any]:
        return {"array": self.value(index).tolist(), "sampling_rate": self.sample_rate}

    def described(self, index: int) -> dict[str, Any]:
        levels = np.abs(self.value(index))
        peaks = np.maximum.reduceat(levels, np.arange(_BAR_COUNT) * len(levels) // _BAR_COUNT)
        bars = "".join(_BARS[height] for height in (peaks / (peaks.max() or 1) * (len(_BARS) - 1)).round().astype(int))
        return {self.name: f"{bars} {len(levels) / self.sample_rate:.2f} s at {self.sample_rate:,} Hz"}

    def summary(self) -> dict[str, Any]:
        seconds = round(int(self.stored_sizes.sum()) / self.sample_rate, 2)
        return {f"{self.name}_seconds": seconds, f"{self.name}_made_from": self._sources}

    def preview(self, entry: BatchPlan) -> Preview:
        return Preview(sound=lambda: self.value(entry.indices.item())[: entry.lengths.item()])


def _is_path_struct(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("array") is None and not value.get("bytes")


def _source(value: Any) -> str | bytes | Mapping[str, Any]:
    """A path, a file's bytes, or Hugging Face's struct of decoded samples."""
    if isinstance(value, Mapping):
        if value.get("array") is not None:
            return value
        value = value.get("bytes") or value.get("path") or value
    if isinstance(value, str) and value.startswith(("http://", "https://")):
        raise ValueError(f"{quote(value)} is a URL, and a build fetches nothing; download it, and give its path")
    if not isinstance(value, bytes | str) or value == "":
        forms = "a path, a sound file's bytes, or {'array': samples, 'sampling_rate': rate}"
        raise ValueError(f"{quote(value)} is not sound; give {forms}")
    return value


def _seconds(key: str, value: Any) -> float | None:
    if value is None or value == "":
        return None
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < math.inf or (key == "duration" and not seconds):
        raise ValueError(f"the {key} {quote(value)} is not a time in seconds, such as 2.5; correct it, or remove it")
    return seconds


def _frames(given: Any) -> Array:
    """Channels may come first, as from torchaudio, or last, as from soundfile."""
    array = np.asarray(given)
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype == np.int16):
        raise ValueError(f"is {array.dtype.name} {list(array.shape)}; give its samples as floats from -1 to 1")
    if not array.size:
        raise ValueError("holds no sound; remove the record")
    with np.errstate(over="ignore"):
        frames: Array = np.atleast_2d(array / _FULL_SCALE if array.dtype == np.int16 else array).astype(np.float32)
    return frames.T if len(frames) <= frames.shape[1] else frames


def _rate(given: Any) -> int:
    if isinstance(given, bool) or not isinstance(given, int | float) or not float(given).is_integer():
        raise ValueError(f"has the sampling_rate {quote(given)}; give a whole number such as 16000")
    return int(given)
