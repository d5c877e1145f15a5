"""Decoding a recording, once for all its cuts, to mono samples at a given rate."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from snugbatch.core import limits
from snugbatch.core.extras import require
from snugbatch.core.types import Array
from snugbatch.inputs.cuts import Cut

# libsndfile opens many a cut-off file as a shorter one, and says so only in its log.
_SHORT_DATA = re.compile(r"^ *(?:data|SSND|Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_SHORT = {"OGG": "(?i)end-of-stream|junk after the last page", "RF64": "does not match value", "VOC": "truncated file"}
_NIST_COUNT = re.compile(rb"\nsample_count -i (\d+)")
# What a program that writes to a pipe puts where the size or the length belongs.
_UNKNOWN_BYTES, _UNKNOWN_FRAMES = 0x7FFF0000, 2**62
# Frames to decode before a stretch: MP3 is silent just after a seek, and a seek into Ogg's last page goes astray.
_RUN_UP = {"MP3": 1 << 16, "OGG": 1 << 18}
# Cuts that start within one span of so many frames are decoded together. How a lossy file's samples are rounded depends
# on where decoding starts, so it starts at the span, whichever cuts a shard has.
_SPAN = 1 << 20
_HEADER_BYTES = _MP3_TAG_BYTES = 1024
# Channels that have nothing in common add up to their own power. Below this share of it, they cancel.
_CANCELLED = 0.1
_LOUDEST = 100  # Mixing may pass 1, but only samples on the scale of whole numbers come this far.
_CUT_OFF = "is cut off or damaged; copy it again, or remove the record"
_REENCODE = "encode it anew, as with ffmpeg -i FILE clip.flac"


class Recording(NamedTuple):
    rate: int
    channels: int
    length: int
    #: Gives the frames from a start to a stop, as float32 `[n, channels]`.
    read: Callable[[int, int], Array]


@contextmanager
def open_recording(source: str | bytes | Recording) -> Iterator[Recording]:
    """Open a file, by its path or content. Here and below, a `ValueError` has words that follow the file's name."""
    if isinstance(source, Recording):
        yield source
        return
    with open(source, "rb") if isinstance(source, str) else tempfile.TemporaryFile() as file:
        if isinstance(source, bytes):
            file.write(source)
            file.flush()
        with _decoder(file.fileno()) as sound:
            _check_header(sound, file.fileno())
            recording = Recording(sound.samplerate, sound.channels, sound.frames, partial(_decode, file.fileno()))
        yield recording


def read_clips(recording: Recording, cuts: Mapping[int, Cut], rate: int) -> dict[int, Array | ValueError]:
    """Give each cut's float32 samples, or what is wrong with it."""
    clips: dict[int, Array | ValueError] = {}
    spans: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
    for key, cut in cuts.items():
        try:
            start, stop = _checked_bounds(recording, cut, rate)
            spans[start // _SPAN][key] = start, stop
        except ValueError as error:
            clips[key] = error
    for bounds in spans.values():
        first = min(start for start, _ in bounds.values())
        frames = recording.read(first, max(stop for _, stop in bounds.values()))
        for key, (start, stop) in bounds.items():
            try:
                clips[key] = _clip(frames[start - first : stop - first], cuts[key].channel, recording.rate, rate)
            except ValueError as error:
                clips[key] = error
    return clips


def _checked_bounds(recording: Recording, cut: Cut, rate: int) -> tuple[int, int]:
    source_rate, channels, length, _ = recording
    if not 0 < source_rate <= limits.MAX_SAMPLE_RATE:
        raise ValueError(f"has a rate of {source_rate:,} Hz, and the limit is {limits.MAX_SAMPLE_RATE:,}; correct it")
    if (cut.channel or 0) >= channels:
        raise ValueError(f"has no channel {cut.channel}: it has {channels}, numbered from 0; correct the record")
    start, stop = cut.bounds(length, source_rate)
    longest = min(limits.MAX_CLIP_SAMPLES / rate, limits.MAX_DECODED_SAMPLES / (source_rate * channels))
    if (seconds := (stop - start) / source_rate) > longest:
        raise ValueError(
            f"lasts {seconds:,.0f} s, and the limit for such a clip is {longest:,.0f} s; cut it into several records,"
            " each with an offset and a duration"
        )
    return start, stop


def _clip(frames: Array, channel: int | None, source_rate: int, rate: int) -> Array:
    frames = frames if channel is None else frames[:, channel : channel + 1]
    if not np.isfinite(frames).all():
        raise ValueError("has samples that are not finite; mend it, or remove the record")
    if (peak := frames.max(initial=0)) > _LOUDEST:
        raise ValueError(f"reaches {peak:,.0f}, but models expect sound from -1 to 1; divide 16-bit samples by 32,768")
    samples: Array = frames[:, 0]
    if (channels := frames.shape[1]) > 1:
        samples = frames.mean(axis=1)
        if np.square(samples * channels).sum() < _CANCELLED * np.square(frames).sum():
            raise ValueError('has channels that cancel when they are averaged; choose one, as with "channel": 0')
    if source_rate != rate:
        samples = library("soxr").resample(samples, source_rate, rate)
    if not len(samples):
        raise ValueError("holds no sound; remove the record")
    return samples


def library(name: str) -> ModuleType:
    return require(name, extra="audio", purpose="Reading sound")


@cache
def _sound_file() -> Any:
    """soundfile's class with a finaliser that runs no Python, since Ctrl-C is lost in one that does."""
    return type("SoundFile", (library("soundfile").SoundFile,), {"__del__": staticmethod(int)})


def _decoder(descriptor: int) -> Any:
    """A file object would be read through callbacks, which swallow Ctrl-C and so make a good clip look damaged."""
    if not os.fstat(descriptor).st_size:
        raise ValueError("is empty; copy it again, or remove the record")
    os.lseek(descriptor, 0, os.SEEK_SET)
    try:
        return _sound_file()(os.dup(descriptor))  # libsndfile closes it, even if it fails.
    except library("soundfile").SoundFileError:
        raise ValueError(f"is not a whole WAV, FLAC, Ogg or MP3 file; copy it again, or {_REENCODE}") from None


def _decode(descriptor: int, start: int, stop: int) -> Array:
    """In one read of a new decoder: soundfile seeks after each read, and GSM cannot seek at all."""
    with _decoder(descriptor) as sound:
        first = max(start - start % _SPAN - _RUN_UP[sound.format], 0) if sound.format in _RUN_UP else start
        first = first if sound.seekable() else 0
        try:
            if first:
                sound.seek(first)
            frames: Array = sound.read(stop - first, "float32", always_2d=True)[start - first :]
        except library("soundfile").SoundFileError:
            raise ValueError(_CUT_OFF) from None
        ends_mp3 = sound.format == "MP3" and stop == sound.frames
    if ends_mp3 and os.fstat(descriptor).st_size - os.lseek(descriptor, 0, os.SEEK_CUR) > _MP3_TAG_BYTES:
        raise ValueError(f"goes on past the length that its header gives, and only that can be read; {_REENCODE}")
    if len(frames) < stop - start and (not ends_mp3 or _states_its_length(descriptor)):
        raise ValueError(_CUT_OFF)
    return frames


def _check_header(sound: Any, descriptor: int) -> None:
    sizes = [(int(stated), int(found)) for stated, found in _SHORT_DATA.findall(sound.extra_info)]
    if sound.format == "NIST":
        sizes += [(int(stated), sound.frames) for stated in _NIST_COUNT.findall(_read_at(descriptor, 0, _HEADER_BYTES))]
    if any(found + 1 < stated < _UNKNOWN_BYTES for stated, found in sizes):  # The one is a byte of padding.
        raise ValueError(_CUT_OFF)
    if sound.format in _SHORT and re.search(_SHORT[sound.format], sound.extra_info):
        raise ValueError(_CUT_OFF)
    if sound.frames >= _UNKNOWN_FRAMES:
        raise ValueError(f"does not say how long it is; {_REENCODE}")
    if not sound.frames and (size := os.fstat(descriptor).st_size) > _HEADER_BYTES:
        fix = "correct that, or encode it anew, as with ffmpeg -ignore_length 1 -i FILE clip.flac"
        raise ValueError(f"has {size:,} bytes, but its header gives the size of its sound as 0; {fix}")
    if not sound.frames:
        raise ValueError("holds no sound; remove the record")


def _states_its_length(mp3: int) -> bool:
    """Without a Xing, Info or VBRI frame after its ID3 tag, an MP3's length is only an estimate."""
    head = _read_at(mp3, 0, 10)
    tag_bytes = sum(byte << 7 * place for place, byte in enumerate(head[:5:-1])) if head.startswith(b"ID3") else 0
    return re.search(rb"Xing|Info|VBRI", _read_at(mp3, tag_bytes, 64)) is not None


def _read_at(descriptor: int, start: int, size: int) -> bytes:
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, size)
