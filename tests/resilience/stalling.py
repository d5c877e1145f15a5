"""A build in a process of its own, whose workers hang once the store has a few shards.

python -m tests.resilience.stalling KIND INPUTS OUT JOBS
"""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from snugbatch.building import build
from snugbatch.building.shards import ShardMaker
from snugbatch.core.files import unfinished_file
from tests.engines import work


@contextmanager
def around_each_job(wrapper):
    """Builds in this block have their workers call `wrapper(run, maker, task)`."""
    real = build.run_tasks

    def run_tasks(call, work, *rest, **named):
        maker = getattr(work, "__self__", None)  # The pass that learns a vocabulary has none.
        return real(call, partial(wrapper, ShardMaker.run, maker) if maker else work, *rest, **named)

    with mock.patch.object(build, "run_tasks", run_tasks):
        yield


def hang_once_a_shard_is_new(run, maker, task):
    signals = maker.folder.parent
    if (signals / "a shard is new").exists():
        with unfinished_file(maker.folder):
            (signals / f"{os.getpid()}.pid").touch()
            time.sleep(200)
    finished = run(maker, task)
    if not all(receipt.is_kept for receipt in finished):
        (signals / "a shard is new").touch()
    return finished


@contextmanager
def stalled_build(kind, out, jobs):
    command = [sys.executable, "-m", __name__, kind.name, kind.new.inputs, out, str(jobs)]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            assert work.eventually(lambda: work.signed_in(out.parent) or process.poll() is not None)
            assert process.poll() is None, process.stderr.read()
            yield process
        finally:
            process.kill()


def _main(kind, inputs, out, jobs):
    """Through the command line, for its way of ending."""
    from snugbatch.cli import main
    from tests.resilience import stalling  # by a name that workers know too
    from tests.resilience.corpora import CORPORA

    @main.app.command()
    def stall():
        with around_each_job(stalling.hang_once_a_shard_is_new):
            CORPORA[kind].build(Path(inputs), out, jobs=int(jobs), overwrite=True)

    sys.exit(main.main(["stall"]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
