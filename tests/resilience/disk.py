"""Watching each write, sync and rename that this process makes."""

import io
import os
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def watched(before):
    """Calls `before(operation, *paths)` first. A write stops for it halfway, so a failure there tears the file."""
    real_open, real_sync, real_replace = Path.open, os.fsync, os.replace

    class WatchedFile(io.FileIO):
        def write(self, content):
            content = memoryview(content).cast("B")
            written = super().write(content[: len(content) // 2])
            before("write", Path(self.name))
            return written + super().write(content[written:])

    def open_file(path, mode="r", *arguments, **options):
        if mode in ("xb", "wb"):
            return io.BufferedWriter(WatchedFile(path, mode))
        return real_open(path, mode, *arguments, **options)

    def sync(descriptor):
        before("sync", Path(f"/proc/self/fd/{descriptor}").readlink())
        real_sync(descriptor)

    def replace(source, target):
        before("rename", Path(source), Path(target))
        real_replace(source, target)

    with mock.patch.object(Path, "open", open_file), mock.patch.multiple(os, fsync=sync, replace=replace):
        yield
