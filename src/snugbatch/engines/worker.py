"""A worker process of the local engine, and the messages that it trades with its parent over a socket."""

import os
import socket
import sys
import threading
from collections.abc import Callable
from functools import cache
from io import BufferedRWPair
from typing import Any, NoReturn

from snugbatch.engines.outcomes import outcome_of, pack, unpack

_LENGTH_BYTES = 8


def send(channel: BufferedRWPair, message: bytes) -> None:
    channel.write(len(message).to_bytes(_LENGTH_BYTES))
    channel.write(message)
    channel.flush()


def receive(channel: BufferedRWPair) -> bytes:
    return _read_exactly(channel, int.from_bytes(_read_exactly(channel, _LENGTH_BYTES)))


def _read_exactly(channel: BufferedRWPair, size: int) -> bytes:
    content = channel.read(size)
    if len(content) < size:
        raise EOFError
    return content


def _serve(channel: BufferedRWPair) -> NoReturn:
    """The first message is the work to do. Each later one is a task for it, and is answered."""
    packed_work = receive(channel)

    @cache
    def work() -> Callable[[Any], Any]:  # Unpacked within a task, so that a failure is reported as that task's.
        function: Callable[[Any], Any] = unpack(packed_work)
        return function

    def answer(task: bytes) -> bytes:
        return pack(outcome_of(lambda: work()(unpack(task))))

    while True:
        send(channel, answer(receive(channel)))


def _exit_with_parent() -> NoReturn:
    """The parent never writes to our standard input, so this read returns only when the parent is gone."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _serve(socket.socket(fileno=int(sys.argv[1])).makefile("rwb"))
    except (EOFError, ConnectionError):
        os._exit(1)
