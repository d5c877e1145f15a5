"""Parsing JSON within the stated limits, with messages that say what to mend."""

import json
from typing import Any

import numpy as np

from snugbatch.core import limits
from snugbatch.core.problems import BadRecordError, quote

_ALL_BUT_QUOTES_AND_BRACKETS = bytes(set(range(256)) - set(b'"[]{}'))
_MARKS_AT_A_TIME = 1 << 18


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
    marks = np.frombuffer(unescaped.translate(None, _ALL_BUT_QUOTES_AND_BRACKETS), np.uint8)
    quotes = depth = 0
    for start in range(0, len(marks), _MARKS_AT_A_TIME):
        some = marks[start : start + _MARKS_AT_A_TIME]
        is_quote = some == ord('"')
        quote_counts = quotes + np.cumsum(is_quote)
        steps = np.where((some == ord("[")) | (some == ord("{")), 1, -1)
        depths = depth + np.cumsum(steps * (~is_quote & (quote_counts % 2 == 0)))
        if depths.max() > limits.MAX_JSON_DEPTH:
            return True
        quotes, depth = quote_counts[-1], depths[-1]
    return False
