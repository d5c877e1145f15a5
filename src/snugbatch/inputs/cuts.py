"""The part of a recording that a record means: a stretch of time, and a channel."""

import math
from typing import NamedTuple

from snugbatch.core.problems import quote
from snugbatch.inputs.records import Record

# Manifests round their durations, and tools differ by some frames over how long an MP3 is.
_SLACK_SECONDS = 0.1


class Cut(NamedTuple):
    """`start` and `end` are seconds, unless `duration` shows that they count samples, as SpeechBrain's do."""

    start: float | None
    end: float | None
    duration: float | None
    channel: int | None

    @classmethod
    def of(cls, record: Record) -> "Cut":
        """Read it from the keys beside the sound. May raise a `ValueError`."""
        start, end, duration = (_time(record, *keys) for keys in (("offset", "start"), ("end", "stop"), ("duration",)))
        if end is not None and end <= (start or 0):
            raise ValueError(f"the end {end:g} is not after the start {start or 0:g}; correct them")
        channel = record.take("channel")
        if channel is None or channel == "":
            return cls(start, end, duration, None)
        if not str(channel).isdecimal():
            raise ValueError(f"the channel {quote(channel)} is no number from 0; correct it, or {_ignore('channel')}")
        return cls(start, end, duration, int(channel))

    @property
    def seconds(self) -> float | None:
        return self.duration if self.duration or self.end is None else self.end - (self.start or 0)

    def bounds(self, length: int, rate: int) -> tuple[int, int]:
        """Its first frame and the one after its last. A `ValueError` has words that follow the recording's name."""
        whole, start, seconds = length / rate, self.start or 0.0, self.seconds
        if self.start is None and self.end is None:
            if seconds is not None and abs(seconds - whole) > _SLACK_SECONDS:
                fix = 'add "offset": 0 to take only that much' if seconds < whole else "copy the file again"
                fault = f"lasts {whole:.2f} s, but the duration is {seconds:g}"
                raise ValueError(f"{fault}; correct it (in seconds), or {fix}, or {_ignore('duration')}")
            return 0, length
        if self.end is not None and self.duration and abs(self.end - start - self.duration) > _SLACK_SECONDS:
            start, seconds = start / rate, (self.end - start) / rate
            if abs(seconds - self.duration) > _SLACK_SECONDS:
                given = f"from {self.start or 0:g} to {self.end:g}, but the duration is {self.duration:g}"
                raise ValueError(f"is to be cut {given}; write all three in seconds")
        if start >= whole or start + (seconds or 0) > whole + _SLACK_SECONDS:
            fault = f"from {start:g} s" if seconds is None else f"from {start:g} to {start + seconds:g} s"
            fix = "write the times in seconds or, if the clip is cut already, list their keys in ignore= (--ignore)"
            raise ValueError(f"lasts {whole:.2f} s, so the stretch {fault} is past its end; {fix}")
        first = round(start * rate)
        return first, length if seconds is None else min(first + round(seconds * rate), length)


def _time(record: Record, *keys: str) -> float | None:
    """The seconds under any of these keys, which must agree."""
    given = {key: value for key in keys if (value := record.take(key)) is not None and value != ""}
    if not given:
        return None
    (key, value), *others = given.items()
    if any(other != value for _, other in others):
        raise ValueError(f"the times {quote(given)} differ; correct them, or {_ignore(key)}")
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < math.inf or (key == "duration" and not seconds):
        raise ValueError(f"the {key} {quote(value)} is not a time in seconds; correct it, or {_ignore(key)}")
    return seconds


def _ignore(key: str) -> str:
    return f"pass ignore=[{key!r}] (--ignore {key})"
