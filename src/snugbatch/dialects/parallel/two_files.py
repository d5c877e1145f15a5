"""Two line-parallel files, cut at the same lines."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from snugbatch.core import limits, utf8
from snugbatch.core.problems import Problem, Problems, count
from snugbatch.core.ragged import Ragged
from snugbatch.core.types import Array
from snugbatch.dialects.parallel.parts import PairInput, PairPart
from snugbatch.inputs.block_records import BlockRecords
from snugbatch.inputs.blocks import JsonBlock, RecordBlock, TextBlock
from snugbatch.inputs.compression import UnreadableError
from snugbatch.inputs.decoding import TextStream
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.text import endless
from snugbatch.inputs.text_parts import CarriedPart, Syntax


class TwoFiles(PairInput):
    has_fields = False

    def __init__(self, source: InputFile, target: InputFile, *, encoding: str | None, part_bytes: int) -> None:
        super().__init__(source, target)
        self._encoding, self._part_bytes = encoding, part_bytes

    def parts(self) -> Iterator[PairPart]:
        source, target = (_Feed(file, self._encoding) for file in self.files)
        while True:
            # Reading whichever is behind keeps both short, however unlike their lines are.
            behind = min(source, target, key=lambda feed: (feed.held_lines, not feed.ended))
            full = behind.held_lines and len(source.held) + len(target.held) >= self._part_bytes
            if not (behind.ended or full):
                behind.read_on()
                continue
            lines, is_last = behind.held_lines, behind.ended
            sides = source.take(lines, is_last=is_last), target.take(lines, is_last=is_last)
            yield _Part(self.files, sides[0].size + sides[1].size, sides)
            if is_last:
                break
        if not (behind.fault or (source.rest_is_blank() & target.rest_is_blank())):
            self.fatal = _unequal(source, target)


@dataclass(frozen=True, eq=False)
class _Part(PairPart):
    sides: tuple[CarriedPart, CarriedPart]

    def digests(self) -> dict[str, str]:
        return {side.file.name: side.digest() for side in self.sides}

    def read(self) -> BlockRecords:
        problems = Problems()
        source, target = (side.read(problems) for side in self.sides)
        unread = [problem.line for problem in problems.errors if problem.line]
        lines = np.setdiff1d(np.concatenate([source.lines, target.lines]), unread)
        records = BlockRecords(RecordBlock(source.file, lines, source.line_count, [{}] * len(lines)), problems)
        records.given = {
            "source": _texts_at(source, lines),
            "target": _texts_at(target, lines),
            "key": [None] * len(lines),
        }
        return records


def _texts_at(block: TextBlock | JsonBlock, lines: Array) -> Ragged:
    """Empty where the block has no record. Decoding all its lines at once is much faster than one by one."""
    by_line = ["", *str(block.data.data, "utf-8", "replace").replace("\r\n", "\n").split("\n")]
    return utf8.from_strings(map(by_line.__getitem__, np.where(np.isin(lines, block.lines), lines, 0).tolist()))


class _Feed:
    """The lines of one file, as they are asked for. The last is given a line end if it has none."""

    def __init__(self, file: InputFile, encoding: str | None) -> None:
        assert file.path is not None
        self.file = file
        self._stream = TextStream(file.path, encoding)
        self._chunks = self._stream.chunks()
        self._counted_bytes = 0
        self.held = bytearray()
        self.held_lines = self.all_lines = 0
        self.ended = False
        self.fault: str | None = None

    def read_on(self) -> None:
        try:
            if not self.held_lines and len(self.held) > limits.MAX_RECORD_BYTES:
                raise endless("line")
            chunk = next(self._chunks, None)
        except UnreadableError as error:
            self.ended, self.fault = True, str(error)
            del self.held[self.held.rfind(b"\n") + 1 :]
            return
        if chunk is None:
            self.ended = True
            chunk = b"\n" if self.held and not self.held.endswith(b"\n") else b""
        lines = chunk.count(b"\n")
        self.held += chunk
        self.held_lines += lines
        self.all_lines += lines

    def take(self, lines: int, *, is_last: bool) -> CarriedPart:
        length = self._length_of(lines)
        payload = bytes(memoryview(self.held)[:length])
        del self.held[:length]
        self.held_lines -= lines
        size, self._counted_bytes = self._stream.raw.position - self._counted_bytes, self._stream.raw.position
        fault = self.fault if is_last and not self.held_lines else None
        return CarriedPart(self.file, size, Syntax("text", "line", self._stream.encoding), fault, is_last, payload)

    def rest_is_blank(self) -> bool:
        """Reads to the end, so that `all_lines` is final."""
        blank = True
        while self.held_lines or not self.ended:
            rest = self.take(self.held_lines, is_last=False).payload
            blank = blank and not rest.decode(errors="replace").strip()
            if not self.ended:
                self.read_on()
        return blank and not self.fault

    def _length_of(self, lines: int) -> int:
        if not lines:
            return 0
        return int(np.flatnonzero(np.frombuffer(self.held, np.uint8) == ord("\n"))[lines - 1]) + 1


def _unequal(source: _Feed, target: _Feed) -> Problem:
    longer, shorter = (source, target) if source.all_lines > target.all_lines else (target, source)
    damage = f" before it fails ({longer.fault})" if longer.fault else ""
    return Problem(
        longer.file.name,
        shorter.all_lines + 1,
        f"this file has {count(longer.all_lines, 'line')}{damage}, but {shorter.file.name} has {shorter.all_lines:,};"
        " each line of the one must pair with that line of the other, so look for a line that is missing or stray",
    )
