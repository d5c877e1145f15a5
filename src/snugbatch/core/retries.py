"""Asking a server again, a bounded number of times."""

import errno
import os
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from snugbatch.core.credentials import client_error, without_credentials

T = TypeVar("T")

_PAUSES = (0.25, 0.5, 1, 2, 4, 8)


class UnreachableError(OSError):
    """A file could not be fetched or mapped, which is no fault of its content."""


def with_retries(act: Callable[[], T], verb: str, url: str, options: Mapping[str, object], name: str = "") -> T:
    """Call `act` with exponential backoff, for the file at `url`, or the one of that `name` below it.

    A missing file or a refusal is not tried again. No error has a secret in it.
    """
    place = f"{without_credentials(url).rstrip('/')}/{name}".rstrip("/")
    for tries, pause in enumerate((*_PAUSES, None), 1):
        try:
            return act()
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), place) from None
        except Exception as error:  # noqa: BLE001
            cause = client_error(error, url, options) + (f"; tried {tries} times" if tries > 1 else "")
            is_refused = isinstance(error, PermissionError)
        if pause is None or is_refused:
            break
        time.sleep(pause)
    # Raised outside the handler, or the traceback would show the client's message, secrets and all.
    raise UnreachableError(errno.EACCES if is_refused else errno.EIO, f"cannot {verb} it ({cause})", place)
