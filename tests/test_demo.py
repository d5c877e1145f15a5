import os
import subprocess
import sys
import tempfile

import pytest

import snugbatch as sb
from snugbatch.cli.demo.script import NAME
from snugbatch.core.compiling import NOTICE


def printed_python(out):
    return out[out.index("from pathlib import") :]


def test_the_printed_python_builds_the_same_stores_and_batches(cli, tmp_path, capsys):
    folder = tmp_path / 'it\'s "a"\n{folder} \\'
    ran = cli("demo", "--out", folder)
    assert (ran.status, ran.err) == (0, "")
    assert printed_python(ran.out) == (folder / NAME).read_text("utf-8")
    names = ("tokens", "pairs", "photos", "lines", "records")
    fingerprints = [sb.open_store(folder / "stores" / name).fingerprint for name in names]

    (folder / "stores").rename(tmp_path / "earlier")
    (folder / "stores").mkdir()
    namespace = {}
    exec(printed_python(ran.out), namespace)
    *loaders, stream = namespace["loaders"]
    assert [loader.data.fingerprint for loader in loaders] == fingerprints
    assert stream.stats["long"].shares == pytest.approx([0.2, 0.8], abs=0.03)
    assert f"then {stream.stats['long'].shares[1]:.1%} of the tokens" in ran.out
    steps = [line.split()[1] for line in ran.out.splitlines() if line.startswith("  iterated")]
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == steps


def test_it_runs_again_in_its_own_folder_and_the_report_command_works(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = cli("demo", "--out", "demo")
    assert cli("demo", "--out", "demo") == first
    assert cli(*first.out.splitlines()[-1].split()[2:]).status == 0
    assert "Verdict" in (tmp_path / "report.html").read_text("utf-8")


def test_by_default_it_keeps_its_files_in_a_temporary_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    ran = cli("demo")
    [folder] = tmp_path.iterdir()
    assert str(folder) in ran.out.splitlines()[0]
    assert (folder / NAME).is_file()


@pytest.mark.parametrize("name", ["inputs", "stores"])
def test_it_never_writes_among_a_users_files(cli, tmp_path, name):
    (tmp_path / name).mkdir()
    ran = cli("demo", "--out", tmp_path)
    assert ran.status == 2
    assert "the demo did not make it; give another --out" in ran.err
    assert list(tmp_path.rglob("*")) == [tmp_path / name]


def test_the_first_run_says_that_it_is_compiling_and_the_second_loads_no_compiler(tmp_path):
    sb.Tokens.build([{"tokens": [1, 2, 3]}], tmp_path / "store")
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-X", "importtime", "-m", "snugbatch", "show", tmp_path / "store"]
    first, second = (subprocess.run(command, env=environment, capture_output=True, text=True, check=True) for _ in "12")
    assert first.stdout == second.stdout
    assert (first.stderr.count(NOTICE), second.stderr.count(NOTICE)) == (1, 0)
    assert "numba.np.linalg" in first.stderr
    assert "numba.np.linalg" not in second.stderr
