"""Decoding a sound file, or a stretch of one, to mono samples at a given rate."""

import io
import os
import re
import tempfile
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from snugbatch.core import limits
from snugbatch.core.extras import require
from snugbatch.core.types import Array

# Manifests round their durations, and tools differ by some frames over how long an MP3 is.
SLACK_SECONDS = 0.1

# libsndfile opens a cut-off WAV or Ogg file as a shorter one, and says so only in its log.
_SHORT_DATA = re.compile(r"^ *(?:data|SSND|Data Size|Riff size|riff) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_SHORT_OGG = re.compile(r"end-of-stream|junk after the last page", re.IGNORECASE)
# What a program that writes to a pipe puts where the size or the length belongs.
_UNKNOWN_BYTES, _UNKNOWN_FRAMES = 0x7FFF0000, 2**62
# Frames to decode before a stretch: MP3 is silent just after a seek, and a seek into Ogg's last page goes astray.
_RUN_UP = {"MP3": 1 << 18, "OGG": 1 << 18}
_MP3_TAG_BYTES = 1024
_CUT_OFF = "is cut off or damaged; copy it again, or remove the record"
_REENCODE = "encode it anew, as with ffmpeg -i FILE clip.flac"


class Clip(NamedTuple):
    samples: Array
    """float32 `[n]`, at the rate that was asked for."""
    source_rate: int
    source_channels: int
    source_seconds: float


def read_clip(file: BinaryIO, rate: int, offset: float | None = None, duration: float | None = None) -> Clip:
    """Decode an open file or a `BytesIO`. A `ValueError` says what is wrong, in words that follow the file's name."""
    if not isinstance(file, io.BytesIO):
        return _read_clip(file.fileno(), rate, offset, duration)
    with tempfile.TemporaryFile() as copy:
        copy.write(file.getvalue())
        copy.flush()
        return _read_clip(copy.fileno(), rate, offset, duration)


def _read_clip(descriptor: int, rate: int, offset: float | None, duration: float | None) -> Clip:
    """A file object would be read through callbacks, which swallow Ctrl-C and so make a good clip look damaged."""
    soundfile, size = _library("soundfile"), os.fstat(descriptor).st_size
    if not size:
        raise ValueError("is empty; copy it again, or remove the record")
    os.lseek(descriptor, 0, os.SEEK_SET)
    try:
        sound = soundfile.SoundFile(os.dup(descriptor))  # libsndfile closes it, even if it fails.
    except soundfile.SoundFileError:
        raise ValueError(f"is not a whole WAV, FLAC, Ogg or MP3 file; copy it again, or {_REENCODE}") from None
    with sound:
        _check_header(sound)
        start, stop = _stretch(sound.frames, sound.samplerate, offset, duration)
        _check_length(stop - start, sound.samplerate, sound.channels, rate)
        first = max(start - _RUN_UP.get(sound.format, 0), 0)
        try:
            if first:
                sound.seek(first)
            frames = sound.read(stop - first, "float32", always_2d=True)[start - first :]
        except soundfile.SoundFileError:
            raise ValueError(_CUT_OFF) from None
        is_mp3, unread_bytes = sound.format == "MP3", size - os.lseek(descriptor, 0, os.SEEK_CUR)
        if is_mp3 and stop == sound.frames and unread_bytes > _MP3_TAG_BYTES:
            raise ValueError(f"goes on past the length that its header gives, and only that can be read; {_REENCODE}")
        if len(frames) < stop - start and (stop < sound.frames or not is_mp3 or _states_its_length(descriptor)):
            raise ValueError(_CUT_OFF)
        return clip_of(frames, sound.samplerate, rate)._replace(source_seconds=sound.frames / sound.samplerate)


def clip_of(frames: Array, source_rate: int, rate: int) -> Clip:
    """From float32 `[n, channels]`."""
    _check_length(len(frames), source_rate, frames.shape[1], rate)
    if not np.isfinite(frames).all():
        raise ValueError("has samples that are not finite; mend it, or remove the record")
    samples = frames[:, 0] if frames.shape[1] == 1 else frames.mean(axis=1)
    if source_rate != rate:
        samples = _library("soxr").resample(samples, source_rate, rate)
    if not len(samples):
        raise ValueError("holds no sound; remove the record")
    return Clip(samples, source_rate, frames.shape[1], len(frames) / source_rate)


def _library(name: str) -> ModuleType:
    return require(name, extra="audio", purpose="Reading sound")


def _check_header(sound: Any) -> None:
    sizes = [(int(stated), int(found)) for stated, found in _SHORT_DATA.findall(sound.extra_info)]
    if any(found + 1 < stated < _UNKNOWN_BYTES for stated, found in sizes):  # The one is a byte of padding.
        raise ValueError(_CUT_OFF)
    if sound.format == "OGG" and _SHORT_OGG.search(sound.extra_info):
        raise ValueError(_CUT_OFF)
    if sound.frames >= _UNKNOWN_FRAMES:
        raise ValueError(f"does not say how long it is; {_REENCODE}")
    if not sound.frames:
        raise ValueError("holds no sound; remove the record")


def _stretch(frames: int, rate: int, offset: float | None, duration: float | None) -> tuple[int, int]:
    """Without an offset, a duration that is about the file's stands for all of it."""
    seconds, begin = frames / rate, offset or 0.0
    end = seconds if duration is None else begin + duration
    if begin >= seconds:
        raise ValueError(f"lasts {seconds:.2f} s, so the offset {begin:g} is past its end; correct the offset")
    if end > seconds + SLACK_SECONDS:
        given = f"the duration is {duration:g}" if offset is None else f"offset and duration end at {end:g}"
        raise ValueError(f"lasts {seconds:.2f} s, but {given}; correct the record (in seconds), or copy the file again")
    if offset is None and end >= seconds - SLACK_SECONDS:
        return 0, frames
    start = round(begin * rate)
    return start, frames if duration is None else min(start + round(duration * rate), frames)


def _check_length(frames: int, source_rate: int, channels: int, rate: int) -> None:
    if not 0 < source_rate <= limits.MAX_SAMPLE_RATE:
        raise ValueError(f"has a rate of {source_rate:,} Hz, and the limit is {limits.MAX_SAMPLE_RATE:,}; correct it")
    longest = min(limits.MAX_CLIP_SAMPLES / rate, limits.MAX_DECODED_SAMPLES / (source_rate * channels))
    if frames / source_rate > longest:
        raise ValueError(
            f"lasts {frames / source_rate:,.0f} s, and the limit for such a clip is {longest:,.0f} s; cut it into"
            " several records, each with an offset and a duration"
        )


def _states_its_length(mp3: int) -> bool:
    """Without a Xing, Info or VBRI frame after its ID3 tag, an MP3's length is only an estimate."""
    os.lseek(mp3, 0, os.SEEK_SET)
    head = os.read(mp3, 10)
    tag_bytes = sum(byte << 7 * place for place, byte in enumerate(head[:5:-1])) if head.startswith(b"ID3") else 0
    os.lseek(mp3, tag_bytes, os.SEEK_SET)
    return re.search(rb"Xing|Info|VBRI", os.read(mp3, 64)) is not None
