"""File systems that fill up or refuse writing even to root, in a mount namespace of the test's own."""

import os
import shlex
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

UNSHARE = ["unshare", *(["--map-root-user"] if os.geteuid() else []), "--mount"]


class SmallDisk:
    """A tmpfs that a shell keeps alive. This process reaches it through that shell's root."""

    def __init__(self, shell, mount_point):
        self._shell, self._mount_point = shell, shlex.quote(str(mount_point))
        self.path = Path(f"/proc/{shell.pid}/root{mount_point}")
        if not self._mount("-t tmpfs -o size=16m tmpfs"):
            pytest.skip("a tmpfs cannot be mounted here")

    def make_read_only(self):
        assert self._mount("-o remount,ro")

    def fill(self, leave):
        status = os.statvfs(self.path)
        (self.path / "ballast").write_bytes(bytes(status.f_bavail * status.f_bsize - leave))

    def free(self):
        (self.path / "ballast").unlink()

    def _mount(self, arguments):
        try:
            self._shell.stdin.write(f"mount {arguments} {self._mount_point}; echo $?\n".encode())
        except BrokenPipeError:
            return False
        return self._shell.stdout.readline() == b"0\n"


@contextmanager
def small_disk(mount_point):
    mount_point.mkdir()
    try:
        shell = subprocess.Popen([*UNSHARE, "sh"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    except FileNotFoundError:
        pytest.skip("this test needs unshare, for a mount namespace")
    with shell:
        yield SmallDisk(shell, mount_point)
