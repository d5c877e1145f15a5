"""Parsing JSON within the stated limits, with messages that say what to mend."""

import json
import re
from itertools import accumulate
from typing import Any

from snugbatch.core import limits
from snugbatch.core.problems import BadRecordError, quote

_ALL_BUT_QUOTES_AND_BRACKETS = bytes(set(range(256)) - set(b'"[]{}'))
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # 1 and -1, as signed bytes.


class BrokenJsonError(BadRecordError):
    def __init__(self, message: str, lines_in: int = 0) -> None:
        super().__init__(message)
        self.lines_in = lines_in


def parse_json(text: str) -> Any:
    if text.count("[") + text.count("{") > limits.MAX_JSON_DEPTH and _is_too_deep(text):
        raise BrokenJsonError(f"this JSON is nested deeper than the limit of {limits.MAX_JSON_DEPTH}; flatten it")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        nearby = quote(text[max(error.pos - 30, 0) : error.pos + 30])
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        message = f"broken JSON at column {error.colno} of {nearby}: {reason[0].lower()}{reason[1:]}; {_fix(error)}"
        raise BrokenJsonError(message, error.lineno - 1) from None
    except ValueError:
        raise BrokenJsonError(f"the JSON {quote(text)} has a number of thousands of digits; shorten it") from None


def _fix(error: json.JSONDecodeError) -> str:
    if error.doc.startswith("'", error.pos):
        return "JSON needs double quotes, so write it with json.dumps, not with str or print"
    if error.msg == "Extra data":
        return "put each record on a line of its own, with nothing after it"
    if error.msg.startswith("Unterminated") or not error.doc[error.pos : error.pos + 80].strip():
        return "it seems to be cut off, so complete or remove it"
    return "mend or remove it"


def _is_too_deep(text: str) -> bool:
    unescaped = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    # Taking out the strings that hold no bracket first leaves little for the pattern to do.
    marks = unescaped.translate(_BRACKETS_AS_STEPS, _ALL_BUT_QUOTES_AND_BRACKETS).replace(b'""', b"")
    steps = memoryview(re.sub(rb'"[^"]*"?', b"", marks)).cast("b")
    return limits.MAX_JSON_DEPTH + 1 in accumulate(steps)
