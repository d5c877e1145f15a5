import sys
import time

import pytest

from snugbatch.engines.progress import Progress


@pytest.fixture
def draw(monkeypatch, capsys):
    def run(*arguments, watched=True, seconds=10):
        monkeypatch.setenv("COLUMNS", "100")
        monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
        monkeypatch.setattr(sys.stderr, "isatty", lambda: watched)
        with monkeypatch.context() as clock:
            clock.setattr(time, "monotonic", iter([0, seconds]).__next__)
            with Progress("building", *arguments) as progress:
                progress.advance(50_000_000)
        return capsys.readouterr().err

    return run


def test_the_line_gives_share_speed_and_time_left_and_is_wiped(draw):
    line = "building [#####               ] 25%  50.0 MB  5.0 MB/s  0:00:30 left"
    assert draw(200_000_000) == f"\r{line}\r{' ' * len(line)}\r"


def test_without_a_total_it_counts(draw):
    assert "building  50,000,000 files  5,000,000 files/s" in draw(None, "files")


def test_it_is_silent_in_a_log_and_for_short_work(draw):
    assert draw(100, watched=False) == draw(100, seconds=0.1) == ""
