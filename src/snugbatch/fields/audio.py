"""Sound, kept as samples at the training rate so that an epoch decodes nothing."""

import numbers
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, final

import numpy as np

from snugbatch.core import limits
from snugbatch.core.checks import whole_number
from snugbatch.core.hashing import hash_content
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.core.randomness import stream_key, uniforms
from snugbatch.core.types import Array
from snugbatch.fields.base import Columns, Field
from snugbatch.fields.packed import PackedReader
from snugbatch.fields.readers import FieldReader, Preview, refuse_unplanned
from snugbatch.fields.transforms import checked_transform, transform_seeds
from snugbatch.inputs.cuts import Cut
from snugbatch.inputs.records import folded
from snugbatch.inputs.sound import Recording, library, open_recording, read_clips
from snugbatch.planning.batch import BatchPlan
from snugbatch.storage.store import StoredField
from snugbatch.storage.tables import Table

if TYPE_CHECKING:
    from snugbatch.inputs.blocks import Block, Values

# Hugging Face's datasets, NeMo's manifests, Hugging Face's audio folders, and the members of a tar.
_USUAL_KEYS = ("audio", "audio_filepath", "file_name", "wav", "flac", "mp3", "ogg", "opus")
_USUAL_SECONDS = 15
_SLOWEST, _FASTEST = 0.25, 4
_SILENT = "{first} is pure silence, as in {n record} in all; remove it if a slip"
_BARS, _BAR_COUNT = "▁▂▃▄▅▆▇█", 48
_FULL_SCALE = np.float32(2**15)


class _Stretch(NamedTuple):
    """A path, a file's bytes or decoded samples, and the part of them that a record means."""

    source: str | bytes | Mapping[str, Any]
    cut: Cut

    @property
    def called(self) -> str:
        return quote(self.source) if isinstance(self.source, str) else "the clip"


@final
class Audio(Field):
    """A WAV, FLAC, Ogg or MP3 file, by its path or its bytes, or Hugging Face's struct. It is copied into the store.

    The record's `offset` or `start`, `duration` or `end`, in seconds, and its `channel` cut the recording. Otherwise
    channels are averaged. The rate is brought to `sample_rate`. Its size is its number of samples, a cap on it may be
    a time such as "30s", and a batch has float32 `[B, T]`, padded with zeros. The key "audio" also finds
    `audio_filepath`, `file_name`, or a tar's sound file.

    A store opened with `speed=(0.9, 1.0, 1.1)` plays each sample at one of those speeds in each epoch. Then
    `transform(samples, seed)` may change the float32 samples of the first such field, but not their number.
    """

    takes_paths = True
    opening_options = ("speed", "transform")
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
                try:
                    stretches[row] = _Stretch(_source(source), Cut.of(record))
                except ValueError as error:
                    stretches[row] = BadRecordError(self._about(str(error)))
            elif self.key == "audio":
                stretches[row] = BadRecordError(
                    f"there is no sound under {', '.join(keys)}; add it, or name another key"
                )
        return stretches

    def linked_bytes(self, value: Any) -> float:
        """As a FLAC file, with about a byte for each sample."""
        if isinstance(value, _Stretch) and isinstance(value.source, str):
            return self.sample_rate * (value.cut.seconds or _USUAL_SECONDS)
        return 0

    def encode_block(self, values: "Values", block: "Block") -> Columns:
        """Each recording is decoded once. It is the subject of all its cuts."""
        subjects, stretches = np.zeros(len(block), np.uint64), list[Any](values)
        cuts: dict[int, dict[int, Cut]] = defaultdict(dict)
        clips: dict[int, Array | ValueError] = {}

        def find(stretch: _Stretch, row: int) -> str | bytes | Recording:
            source, subjects[row] = _found(stretch.source, block, row)
            cuts[int(subjects[row])][row] = stretch.cut
            return source

        def encode(source: str | bytes | Recording, row: int) -> Array:
            if row not in clips:
                clips.update(self._clips(source, cuts[int(subjects[row])], block, row))
            if isinstance(clip := clips.pop(row), ValueError):
                raise ValueError(f"{stretches[row].called} {clip}")
            if not clip.any():
                block.doubt([row], _SILENT, stretches[row].called)
            return self.encode(clip)

        return {**self._packed_columns(self._each(values, block, find, None), block, encode), "subject": subjects}

    @classmethod
    def open(cls, stored: StoredField, table: Table, root: Path | None, **options: Any) -> FieldReader:
        return AudioReader(cls(stored.key, **stored.options), stored, table, **options)

    def _clips(
        self, source: str | bytes | Recording, cuts: dict[int, Cut], block: "Block", row: int
    ) -> Mapping[int, Array | ValueError]:
        try:
            with open_recording(source) as recording:
                clips = read_clips(recording, cuts, self.sample_rate)
        except ValueError as error:
            return dict.fromkeys(cuts, error)
        except OSError as error:
            return dict.fromkeys(cuts, ValueError(f"cannot be read ({error.strerror}); mend it, or remove the record"))
        channels = "mono" if recording.channels == 1 else f"{recording.channels} channels"
        if made := sum(not isinstance(clip, ValueError) for clip in clips.values()):
            block.tally(f"{self._name} made from", f"{recording.rate} Hz {channels}", row, made)
        return clips


class AudioReader(PackedReader):
    """A speed depends on the seed, the epoch and the store's row alone, so all sounds of a sample get the same."""

    sample_rate: int

    def __init__(
        self,
        field: Audio,
        stored: StoredField,
        table: Table,
        *,
        speed: float | Sequence[float] | None = None,
        transform: Callable[[Array, int], Any] | None = None,
    ) -> None:
        super().__init__(field, stored, table)
        types = {own.name: own.type for own in stored.store.fields}
        is_first = self.name == next(name for name in types if types[name] == stored.type)  # A second is a target.
        self._speeds, self._transform = _checked_speeds(speed), checked_transform(transform) if is_first else None
        self.draws, self.augments = bool((self._speeds != 1).any()), self._transform is not None
        self.sample_rate, self.truncatable = field.sample_rate, "snugbatch.Text" not in types.values()
        self.join_key = None if self.draws or self.augments else field.sample_rate
        self._sources = dict(sorted(stored.store.manifest.notes.get(f"{self.name} made from", {}).items()))

    def sizes(self, seed: int, epoch: int) -> Array:
        return self._drawn(np.arange(len(self)), seed, epoch)[1] if self.draws else self.stored_sizes

    def groups(self) -> None:
        return None

    def traits(self) -> dict[str, object]:
        return {f"sample rate of {self.name}": self.sample_rate}

    def read(self, batch: BatchPlan) -> list[Array]:
        """Unless they are altered, as they are stored: `pad` converts them on their way into the batch."""
        clips = list(map(self.stored, batch.indices.tolist()))
        if self.draws:
            clips = self._at_planned_speeds(clips, batch)
        if self._transform is not None:
            clips = list(map(partial(self._transformed, self._transform), clips, transform_seeds(batch)))
        return [clip[:length] for clip, length in zip(clips, batch.lengths.ravel().tolist(), strict=True)]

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

    def _drawn(self, indices: Array, seed: int, epoch: int) -> tuple[Array, Array]:
        """Each sample's speed, and its size at that."""
        chances = uniforms(stream_key(seed, epoch, "speed"), self.table.store_rows(indices))
        speeds = self._speeds[(chances * len(self._speeds)).astype(np.int64)]
        return speeds, np.ceil(self.stored_sizes[indices] / speeds).astype(np.int64)

    def _at_planned_speeds(self, clips: list[Array], batch: BatchPlan) -> list[Array]:
        """A plan has the stored size where the drawn one would be overlong."""
        planned, stored = batch.sizes.ravel(), self.stored_sizes[batch.indices]
        speeds, sizes = self._drawn(batch.indices, batch.seed, batch.epoch)
        refuse_unplanned(self.name, np.where(sizes == planned, sizes, stored), planned)
        for entry in np.flatnonzero(planned != stored).tolist():
            played = library("soxr").resample(self.field.decode(clips[entry]), speeds[entry], 1)
            clips[entry] = self.field.collate([played], planned[entry])[0]  # soxr rounds its length.
        return clips

    def _transformed(self, transform: Callable[[Array, int], Any], clip: Array, seed: int) -> Array:
        result = np.asarray(transform(self.field.decode(clip), seed))
        if result.shape != clip.shape or result.dtype.kind != "f":
            raise ValueError(
                f"transform must return as many floats as it gets, but made {result.dtype.name} {list(result.shape)}"
                f" of {len(clip)}; batches are planned by length, so to change that, use speed="
            )
        return result


def _checked_speeds(given: Any) -> Array:
    speeds = list(given) if isinstance(given, list | tuple | np.ndarray) else [1 if given is None else given]
    are_numbers = all(isinstance(speed, numbers.Real) and not isinstance(speed, bool) for speed in speeds)
    if not speeds or not are_numbers or not all(_SLOWEST <= speed <= _FASTEST for speed in speeds):
        raise ValueError(f"speed must list factors from {_SLOWEST} to {_FASTEST}, as in (0.9, 1.1), not {quote(given)}")
    return np.array(speeds, np.float64)


def _source(value: Any) -> str | bytes | Mapping[str, Any]:
    """A path, a file's bytes, or Hugging Face's struct of decoded samples."""
    if isinstance(value, Mapping):
        if value.get("array") is not None:
            return value
        value = value.get("bytes") or value.get("path") or value
    if not isinstance(value, bytes | str) or value == "":
        forms = "a path, a sound file's bytes, or {'array': samples, 'sampling_rate': rate}"
        raise ValueError(f"{quote(value)} is not sound; give {forms}")
    return value


def _found(source: str | bytes | Mapping[str, Any], block: "Block", row: int) -> tuple[str | bytes | Recording, int]:
    """A recording as it can be opened, and the hash of its content."""
    if isinstance(source, str):
        link = block.link(row, source)
        return link.path, link.hash or 0
    if isinstance(source, bytes):
        return source, hash_content(source)
    frames, rate = _frames(source["array"]), _rate(source.get("sampling_rate"))
    recording = Recording(rate, frames.shape[1], len(frames), lambda start, stop: frames[start:stop])
    return recording, hash_content(b"%d %d " % (rate, len(frames)) + frames.tobytes())


def _frames(given: Any) -> Array:
    """Channels may come first, as from torchaudio, or last, as from soundfile."""
    array = np.asarray(given)
    if array.ndim not in (1, 2) or not (array.dtype.kind == "f" or array.dtype == np.int16):
        raise ValueError(f"the clip is {array.dtype.name} {list(array.shape)}; give its samples as floats from -1 to 1")
    if not array.size:
        raise ValueError("the clip holds no sound; remove the record")
    with np.errstate(over="ignore"):
        frames: Array = np.atleast_2d(array / _FULL_SCALE if array.dtype == np.int16 else array).astype(np.float32)
    return frames.T if len(frames) <= frames.shape[1] else frames


def _rate(given: Any) -> int:
    if isinstance(given, bool) or not isinstance(given, int | float) or not float(given).is_integer():
        raise ValueError(f"the clip has the sampling_rate {quote(given)}; give a whole number such as 16000")
    return int(given)
