"""Tasks for the engines' tests. Workers import this module, so it imports little."""

import os
import signal
import sys
import time
import warnings
from pathlib import Path

from snugbatch.core.problems import DataError, DataWarning


def add(shared, task):
    return shared + task


def sleep(_, seconds):
    time.sleep(seconds)
    return seconds


def surroundings(_, name):
    return os.getpid(), os.environ.get("TOKENIZERS_PARALLELISM"), Path(name).read_text()


def span(_, seconds):
    start = time.time()
    time.sleep(seconds)
    return start, time.time()


class PickyError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def die_after_a_write(frame, event, function):
    if event == "c_return" and function is os.write:
        os.kill(os.getpid(), signal.SIGKILL)


def misbehave(_, how):
    if how == "bad data":
        raise DataError.at("corpus.txt", 7, "is wrong")
    if how == "unpicklable":
        raise PickyError(1, 2)
    if how == "warn":
        warnings.warn("take care", DataWarning, stacklevel=1)
    if how == "print":
        print("chatter")
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "die while answering":
        sys.setprofile(die_after_a_write)
        return bytes(1 << 20)  # so long that its length is written first, alone
    if how == "exit":
        os._exit(3)
    return how


def first_time(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die_once(folder, task):
    if task == 2 and first_time(folder / "died"):
        os.kill(os.getpid(), signal.SIGKILL)
    return task


def sign_in_and_hang(folder, task):
    if task:
        (folder / f"{os.getpid()}.pid").touch()
        time.sleep(120)


def signed_in(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
