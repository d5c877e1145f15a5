import re
import sys

import pytest
import tqdm.std

from snugbatch.engines.progress import Progress


@pytest.fixture
def draw(monkeypatch, capsys):
    def run(*arguments, watched=True, seconds=10):
        now = 0
        monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
        monkeypatch.setattr(sys.stderr, "isatty", lambda: watched)
        monkeypatch.setattr(tqdm.std, "time", lambda: now)
        monkeypatch.setattr(tqdm.tqdm, "monitor_interval", 0)
        with Progress("building", *arguments) as progress:
            now = seconds
            progress.advance(50_000_000)
        return capsys.readouterr().err

    return run


def test_the_line_gives_share_speed_and_time_left_and_is_wiped(draw):
    assert re.fullmatch(r"\rbuilding: +25%\|.*\| 50.0M/200M \[00:10<00:30, 5.00MB/s\]\r +\r", draw(200_000_000))


def test_without_a_total_it_counts(draw):
    assert "building: 50.0M files [00:10, 5.00M files/s]" in draw(None, "files")


def test_it_is_silent_in_a_log_and_for_short_work(draw):
    assert draw(100, watched=False) == draw(100, seconds=0.1) == ""
