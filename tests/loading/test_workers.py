import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from functools import partial

import numpy as np
import pytest

import snugbatch as sb
from tests.loading.toys import LENGTHS, Toy, plain, toy_loader, workers_alive

INLINE, THREADS = {"workers": 0}, {"workers": 2}
FORKED = {"workers": 2, "worker_type": "process", "start_method": "fork"}


class Faulty(Toy):
    """Calls `fault` for any batch that holds sample 17."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def collate(self, batch):
        if 17 in batch.indices:
            self.fault()
        return super().collate(batch)


def throw(error):
    raise error


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    yield
    assert workers_alive() == []


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 1},
        {"workers": 4},
        {"workers": 50},
        FORKED,
        {"workers": 1, "worker_type": "process", "start_method": "spawn"},
        {"workers": 1, "worker_type": "process", "start_method": "forkserver"},
    ],
    ids=str,
)
def test_batches_are_the_same_for_any_workers(options):
    inline, loader = (toy_loader(data=Toy(jitter=2), **chosen) for chosen in (INLINE, options))
    for _ in range(1 if options.get("start_method") in ("spawn", "forkserver") else 2):
        assert plain(loader) == plain(inline)


def test_no_workers_start_nothing():
    assert not any(workers_alive() for _ in toy_loader(workers=0, worker_type="process"))


@pytest.mark.parametrize("options", [THREADS, FORKED])
def test_leaving_a_loop_stops_the_workers(options):
    loader = toy_loader(**options)
    for _ in loader:
        assert workers_alive()
        break
    assert workers_alive() == []
    with pytest.raises(KeyboardInterrupt):
        for _ in loader:
            raise KeyboardInterrupt
    assert workers_alive() == []
    batches = iter(loader)
    for _ in range(len(loader)):
        next(batches)
    assert workers_alive() == []


def test_workers_read_only_a_few_batches_ahead():
    made = []
    data = sb.wrap(LENGTHS, LENGTHS, lambda samples, plan: made.append(plan.step) or {})
    batches = iter(toy_loader(data=data, workers=2))
    next(batches)
    while len(made) < 5:
        time.sleep(0.001)
    batches.close()
    assert sorted(made) == [0, 1, 2, 3, 4]


class Watched(Toy):
    def __init__(self, failing_epoch=None):
        super().__init__()
        self.planners, self.failing_epoch = [], failing_epoch

    def sizes(self, *, seed=0, epoch=0):
        self.planners.append((epoch, threading.current_thread() is threading.main_thread()))
        if epoch == self.failing_epoch:
            raise OSError("the disk is gone")
        return super().sizes(seed=seed, epoch=epoch)


def test_the_next_epoch_is_planned_once_in_the_background():
    loader = toy_loader(data=Watched(), workers=1)
    loader.data.planners.clear()
    for epoch in range(2):
        loader.set_epoch(epoch)
        assert len(loader) == len(list(loader))
    assert loader.data.planners == [(0, True), (1, False), (2, False)]


def test_an_error_in_planning_waits_for_its_epoch():
    loader = toy_loader(data=Watched(failing_epoch=1), workers=1)
    assert len(loader) == len(list(loader))
    assert loader.state_dict()["epoch"] == 1
    with pytest.raises(OSError, match="the disk is gone"):
        list(loader)


@pytest.mark.parametrize("options", [INLINE, THREADS, FORKED])
@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (ZeroDivisionError("boom"), ZeroDivisionError, "boom"),
        (KeyError("caption"), KeyError, "caption"),
        (sb.DataError.at("a.png", None, "cut off"), sb.DataError, "a.png: cut off"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), RuntimeError, "UnicodeDecodeError: 'utf-8' codec"),
        (StopIteration(), RuntimeError, "StopIteration"),
    ],
)
def test_an_error_reaches_the_caller_in_its_turn_with_the_sample_named(options, error, kind, text):
    loader, seen = toy_loader(data=Faulty(partial(throw, error)), **options), []
    with pytest.raises(kind) as raised:
        seen.extend(loader)
    assert text in str(raised.value)
    assert "while loading sample 17 in epoch 0" in str(raised.value)
    assert getattr(raised.value, "problems", None) == getattr(error, "problems", None)
    assert loader.step == len(seen)
    assert 17 in loader.plan.batch(loader.step).indices


def test_an_error_of_no_single_sample_names_the_batch():
    data = sb.wrap([[1], [1, 2]], [1, 2], lambda samples, plan: {"rows": np.stack(samples)})
    with pytest.raises(ValueError, match=r"same shape \(while loading the batch of samples \d, \d in epoch 0\)"):
        toy_loader(sb.Padded(batch_size=2), data)[0]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(partial(os._exit, 3), "exit status 3"), (partial(signal.raise_signal, signal.SIGKILL), "want of memory")],
)
def test_a_worker_that_dies_raises(fault, cause):
    with pytest.raises(RuntimeError, match=rf"a worker process died while loading .*\b17\b.*{cause}"):
        list(toy_loader(data=Faulty(fault), **FORKED))


def interrupt_parent_and_hang():
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(600)


def test_ctrl_c_does_not_wait_for_a_stuck_process():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(toy_loader(data=Faulty(interrupt_parent_and_hang), **FORKED))
    finally:
        signal.signal(signal.SIGINT, previous)


def test_warnings_of_a_process_reach_the_caller():
    with pytest.warns(UserWarning, match="odd sample"):
        list(toy_loader(data=Faulty(partial(warnings.warn, "odd sample")), **FORKED))


def test_what_does_not_pickle_is_explained():
    data = sb.wrap(LENGTHS, LENGTHS, lambda samples, plan: {"lock": threading.Lock()})
    with pytest.raises(TypeError, match=r"need a dataset that pickles.*at the top level of a module"):
        list(toy_loader(data=data, worker_type="process", workers=1, start_method="spawn"))
    with pytest.raises(TypeError, match="a batch from a worker process must pickle"):
        list(toy_loader(data=data, **FORKED))


def test_processes_do_not_repeat_each_others_global_draws():
    data = sb.wrap(LENGTHS, LENGTHS, lambda samples, plan: {"draw": np.random.random()})
    one, two = (toy_loader(data=data, **FORKED | {"workers": workers}) for workers in (1, 2))
    draws = [batch["draw"] for _ in range(2) for batch in two]
    assert len(set(draws)) == len(draws)
    assert [batch["draw"] for _ in range(2) for batch in one] == draws


KILLED_SCRIPT = """
import multiprocessing, os, signal, sys
import snugbatch as sb
data = sb.wrap(range(50), [1] * 50, lambda samples, plan: {"large": bytes(1 << 22)})
for _ in sb.Loader(data, sb.Padded(2), worker_type="process", start_method="fork"):
    print(len(multiprocessing.active_children()), "torch" in sys.modules, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_workers_end_with_a_killed_parent_and_torch_is_never_imported():
    # The workers inherit the pipe of standard output, so `run` returns only once they are gone too.
    result = subprocess.run([sys.executable, "-c", KILLED_SCRIPT], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, "2 False\n"), result.stderr


HALF_READ_SCRIPT = """
import sys
import snugbatch as sb

data, strategy = sb.Tokens.build([{"input_ids": [1, 2]}] * 100, sys.argv[1], jobs=1), sb.Padded(batch_size=2)
loaders = [sb.Loader(data, strategy, worker_type=kind) for kind in ("thread", "process")]
iterators = [iter(loader) for loader in (*loaders, sb.Stream({"a": data}, [sb.Phase(50, strategy)]))]
print([len(next(batches)["input_ids"]) for batches in iterators])
"""


def test_half_read_iterators_end_in_silence_at_exit(tmp_path):
    result = subprocess.run([sys.executable, "-c", HALF_READ_SCRIPT, tmp_path / "s"], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[2, 2, 2]\n", "")


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}], ids=str)
def test_a_dataloader_that_would_repeat_its_epoch_is_stopped(options):
    from torch.utils.data import DataLoader

    loader, unshuffled = toy_loader(), toy_loader(shuffle=False)
    outer = DataLoader(loader, batch_size=None, **options)
    assert plain([loader[0], loader[-1]]) == plain([loader[0], loader[-1]])
    peeked = next(iter(outer))
    assert plain(outer)[0] == plain([peeked])[0]
    again = iter(outer)
    with pytest.raises(RuntimeError, match=r"very same batches; call loader\.set_epoch\(epoch\) before each pass"):
        next(again)
    list(again)  # which stops its workers
    loader.set_epoch(1)
    assert plain(outer) == plain(loader)
    evaluation = DataLoader(unshuffled, batch_size=None)
    assert plain(evaluation) == plain(evaluation)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_persistent_dataloader_workers_follow_the_epoch(method):
    from torch.utils.data import DataLoader

    loader, inline = (toy_loader(data=Toy(jitter=20)) for _ in range(2))
    outer = DataLoader(loader, batch_size=None, num_workers=1, multiprocessing_context=method, persistent_workers=True)
    for epoch in (0, 1, 0):
        loader.set_epoch(epoch)
        inline.set_epoch(epoch)
        assert plain({key: value.numpy() for key, value in batch.items()} for batch in outer) == plain(inline)
