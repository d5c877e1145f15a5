import json
import re
import subprocess
import sys

import numpy as np
import pytest

import snugbatch as sb
from snugbatch.core.quoting import shell_command
from tests.tokens.twins import ids_of, write_jsonl

LENGTHS = np.random.default_rng(0).integers(2, 60, 200).tolist()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    return sb.Tokens.build(write_jsonl(folder / "a.jsonl", [[7] * n for n in LENGTHS]), folder / "store").path


def test_build_then_rerun(tmp_path, cli):
    (tmp_path / "a.txt").write_text("one\ntwo\nthree\n")
    command = ["build", "tokens", tmp_path / "a.txt", "-o", tmp_path / "s", "--tokenizer", "bytes", "--eos", "auto"]
    first = cli(*command, "--group", 2)
    assert (first.status, first.err, first.out) == (0, "", f"{tmp_path / 's'}: 2 samples, 14 tokens, 1 shard\n")
    again = cli(*command, "--group", 2, "--json")
    assert (again.json["samples"], again.json["unchanged"], "up to date" in again.err) == (2, True, True)
    changed = cli(*command)
    assert (changed.status, changed.out, "--overwrite" in changed.err) == (1, "", True)
    assert cli(*command[:-1], "10", "--overwrite").status == 0
    assert ids_of(sb.Tokens(tmp_path / "s"))[0] == list(b"one\n")


def test_bad_records_go_to_standard_error_by_file_and_line(tmp_path, cli):
    path = write_jsonl(tmp_path / "a.jsonl", [{"tokens": [1]}, {"tokens": [1.5]}])
    failed = cli("build", "tokens", path, "-o", tmp_path / "s", "--json")
    assert (failed.status, failed.out) == (1, "")
    assert failed.err.startswith(f"{path}:2: entry 0 of 'tokens' is 1.5")
    skipped = cli("build", "tokens", path, "-o", tmp_path / "s", "--json", "--skip-bad")
    assert (skipped.status, skipped.json["errors"], f"{path}:2:" in skipped.err) == (0, 1, True)


@pytest.mark.parametrize(
    ("flags", "strategy"),
    [
        ("", sb.Packed(2048, overlong="split")),
        ("--pack 64 --batch-size 4 --tail fill", sb.Packed(64, rows=4, tail="fill")),
        ("--pack 32 --rows 2 --method concat --max-length 16", sb.Packed(32, rows=2, method="concat", max_length=16)),
        ("--budget 256 --slack 0 --multiple-of 8", sb.Padded(256, slack=0, multiple_of=8)),
        ("--slack 0", sb.Padded(4096, slack=0)),
        ("--batch-size 8 --min-length 5 --same-size", sb.Padded(batch_size=8, min_length=5, same_size=True)),
    ],
)
def test_plan_gives_the_librarys_stats(store, cli, flags, strategy):
    ran = cli(
        "plan", store, *flags.split(), "--world-size", 2, "--accumulation", 2, "--seed", 3, "--epoch", 1, "--json"
    )
    stats = sb.plan(LENGTHS, strategy, world_size=2, accumulation=2, seed=3, epoch=1).stats.as_dict()
    assert stats.items() <= ran.json.items()


def test_plan_says_what_is_wasted_and_what_is_skipped(store, cli):
    out = cli("plan", store, "--pack", 50, "--overlong", "skip").out
    assert all(words in out for words in ("steps", "random batches", f"{sum(n > 50 for n in LENGTHS)} samples"))
    overlong = cli("plan", store, "--pack", 58)
    assert (overlong.status, f"a.jsonl:{LENGTHS.index(59) + 1}: " in overlong.err) == (1, True)


def test_plan_of_a_mix_gives_each_parts_share_and_repeats(store, cli):
    parts = cli("plan", store, store, "--weights", "3,1", "--json").json["parts"]
    assert [(part["share"], part["repeats"]) for part in parts] == [(0.75, 1.5), (0.25, 0.5)]
    assert "75.0%" in cli("plan", store, store, "--weights", "3,1").out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("plan --pack 8 --budget 8", "choose one"),
        ("plan --pack 0", "--pack must be at least 1"),
        ("plan --world-size 0", "--world-size must be at least 1"),
        ("plan --pack 8 --rows 2 --batch-size 3", "another name for --rows"),
        ("plan --pack many", "--pack"),
        ("plan --budget 1e3", "whole number"),
        ("plan --pack 64 --slack 0", "no use for --slack"),
        ("plan --resolution 512", "for images"),
        ("plan --root photos", "for a store of images"),
        ("show --sample 200", "out of range"),
        ("export --format vietocr -o out", "'jsonl', 'internlm'"),
    ],
)
def test_bad_usage_is_status_2(store, cli, arguments, words):
    command, *flags = arguments.split()
    ran = cli(command, store, *flags)
    assert (ran.status, ran.out, words in ran.err) == (2, "", True)


@pytest.mark.parametrize("command", ["plan", "show", "check"])
def test_a_folder_that_is_no_store_is_status_1(tmp_path, cli, command):
    ran = cli(command, tmp_path)
    assert (ran.status, "not a store" in ran.err) == (1, True)


def test_show_keeps_the_datas_text_as_text(tmp_path, cli, monkeypatch):
    text = "[bold]x[/bold] \x1b]0;title\x07 \u202e:smile:"
    sb.Tokens.build([{"prompt": "ask ", "completion": text}], tmp_path / "s", tokenizer="bytes")
    escaped = r"[bold]x[/bold] \x1b]0;title\x07 \u202e:smile:"
    assert f"ask ⟦{escaped}⟧" in cli("show", tmp_path / "s").out
    assert cli("show", tmp_path / "s", "--sample", 0, "--json").json["spans"] == [["ask ", False], [text, True]]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert f"\x1b[32m{escaped}\x1b[0m" in cli("show", tmp_path / "s", "--sample", 0).out


def test_printed_commands_survive_a_shell():
    words = ["a b", "$(id)", "it's", "`x`;y"]
    ran = subprocess.run(
        shell_command("printf", "%s\\n", *words), shell=True, capture_output=True, text=True, check=True
    )
    assert ran.stdout.splitlines() == words


def test_check_names_each_damaged_or_missing_shard(tmp_path, cli):
    data = sb.Tokens.build(
        write_jsonl(tmp_path / "a.jsonl", [[i] * 9 for i in range(9)]), tmp_path / "s", shard_bytes=70
    )
    assert cli("check", data.path, "--json").json["ok"]
    flipped, missing, *_ = sorted(data.path.glob("*.arrow"))
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"?")
    missing.unlink()
    ran = cli("check", data.path, "--json")
    assert (ran.status, {problem["file"] for problem in ran.json["problems"]}) == (1, {str(flipped), str(missing)})
    assert flipped.name in ran.err
    assert missing.name in ran.err


def test_export(store, tmp_path, cli):
    assert cli("export", store, "--format", "jsonl", "-o", tmp_path / "out.jsonl").status == 0
    assert [len(json.loads(line)["tokens"]) for line in (tmp_path / "out.jsonl").read_text().splitlines()] == LENGTHS
    again = cli("export", store, "-o", tmp_path / "out.jsonl")
    assert (again.status, "--overwrite" in again.err) == (1, True)


def test_help_loads_nothing_heavy():
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "snugbatch", "--help"], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "numba", "pyarrow", "PIL", "torch"}
    assert all(command in ran.stdout for command in ("demo", "build", "plan", "show", "check", "export", "bpe"))


def test_real_text_from_file_to_batches(outside_data, tmp_path, cli):
    built = cli(
        "build", "tokens", outside_data / "text/hi.txt.xz", "-o", tmp_path / "s", "--tokenizer", "bytes", "--json"
    )
    planned = cli("plan", tmp_path / "s", "--pack", 2048, "--rows", 8, "--overlong", "split", "--json").json
    batches = list(sb.Loader(sb.Tokens(tmp_path / "s"), sb.Packed(2048, rows=8, overlong="split")))
    assert len(batches) == planned["steps"]
    assert sum(np.count_nonzero(batch["input_ids"]) for batch in batches) == built.json["tokens"]


def test_plan_of_a_mix_prints_what_is_delivered_after_cuts(tmp_path, cli):
    short, long = (sb.Tokens.build([[1] * n] * count, tmp_path / str(n)).path for n, count in ((5, 640), (160, 20)))
    parts = cli("plan", short, long, "--weights", "1,1", "--pack", "20", "--overlong", "truncate", "--json").json[
        "parts"
    ]
    assert [part["repeats"] for part in parts] == [1800 / 3200, 1800 / 400]
    assert [part["delivered"] for part in parts] == pytest.approx([0.5, 0.5], abs=0.01)


def test_plan_counts_attention_and_suggests_balance_where_it_pays(tmp_path, cli):
    store = sb.Tokens.build([[1] * 8192] * 16 + [[1] * 512] * 256, tmp_path / "store").path
    flags = "plan", store, "--pack", "8192", "--world-size", "4"
    assert re.search(
        r"0.0% of the ranks' time; [1-9]\d?.\d% with attention.*\n +--balance would make that 0.0%", cli(*flags).out
    )
    assert cli(*flags, "--balance", "--json").json["idle_with_attention"] == 0
    assert "--balance" not in cli(*flags, "--balance").out + cli(*flags, "--accumulation", "8").out


def test_multiple_of_alone_still_pads(store, cli):
    assert "Padded(" in cli("plan", store, "--multiple-of", "8").out
    assert "Packed(" in cli("plan", store, "--multiple-of", "8", "--rows", "2").out
