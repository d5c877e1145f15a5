"""The settings that a report compares, and the commands that it prints."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import snugbatch as sb
from snugbatch.core.quoting import shell_command
from snugbatch.report.commands import as_call, as_command, plan_options
from snugbatch.report.nearby import best_of, nearby_settings

LENGTHS = np.random.default_rng(0).integers(1, 200, 3000)


def settings_for(data, strategy, **options):
    return nearby_settings(data, sb.plan(data, strategy, **options))


@pytest.mark.parametrize(
    ("kind", "strategy", "options"),
    [
        ("tokens", sb.Packed(256, rows=4, overlong="split", tail="fill"), {"world_size": 3, "accumulation": 2}),
        ("tokens", sb.Padded(2048, max_length=128, overlong="skip", multiple_of=8), {"seed": -4, "epoch": 2}),
        ("pairs", sb.Padded({"target": 300}, batch_size=20, same_size=True), {"shuffle": False}),
        ("photos", sb.AspectBuckets(256, 4, shapes=[(256, 256), (320, 192)], max_crop=0.1), {}),
        ("lines", sb.Padded(3000), {"world_size": 2}),
    ],
)
def test_each_settings_command_and_call_give_its_figures(demo, cli, kind, strategy, options):
    data = demo[kind][0]
    plan = sb.plan(data, strategy, **options)
    settings = nearby_settings(data, plan)
    assert len(settings) >= 3
    for setting in settings:
        _program, *words = shlex.split(as_command(data, setting.strategy, plan_options(plan)))
        assert setting.stats.as_dict().items() <= cli(*words, "--json").json.items()
        namespace = {"sb": sb, "data": data}
        exec(f"plan = {as_call(setting.strategy, plan_options(plan))}", namespace)
        assert namespace["plan"].stats == setting.stats


def test_the_command_of_a_mix_keeps_its_weights(demo, cli):
    data, strategy = demo["tokens"]
    mix = sb.Mix([data, data], [1, 2], by="samples", total=1000)
    _program, *words = shlex.split(as_command(mix, strategy, {}))
    assert sb.plan(mix, strategy).stats.as_dict().items() <= cli(*words, "--json").json.items()


def test_the_command_names_a_root_only_if_the_photos_moved(demo, tmp_path):
    data, strategy = demo["photos"]
    assert "--root" not in as_command(data, strategy, {})
    assert as_command(sb.Images(data.path, root=tmp_path), strategy, {}).endswith(f" --root {tmp_path}")


def test_what_the_command_line_cannot_open_gets_no_command(demo):
    data, strategy = demo["tokens"]
    subset = data.select([0, 1])
    for other in (subset, sb.Mix([data, subset]), sb.Mix([data, data]).select([0]), LENGTHS):
        assert as_command(other, strategy, {}) is None


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_shell_reads_a_command_back_as_its_words():
    words = [
        "a b",
        "$(echo no)",
        "`echo no`;",
        "it's",
        "new\nline",
        "\x1b[2J'\\7",
        os.fsdecode(b"\xff1"),
        "\u202eé",
        "*",
    ]
    command = shell_command("printf", r"%s\0", Path("--overwrite"), *words)
    assert command.isprintable()
    printed = subprocess.run(["bash", "-c", command], capture_output=True, check=True).stdout
    assert os.fsdecode(printed).split("\0")[:-1] == ["./--overwrite", *words]


def test_good_settings_are_kept():
    settings = settings_for(LENGTHS, sb.Packed(512, rows=4))
    assert len(settings) == 4
    assert best_of(settings) is settings[0]


def test_a_setting_that_cuts_nothing_beats_one_that_truncates():
    best = best_of(settings_for(LENGTHS, sb.Packed(128, rows=8, overlong="truncate")))
    assert best.stats.truncated == 0
    assert best.strategy.capacity * best.strategy.rows == 128 * 8


def test_less_waste_never_pays_for_splitting_samples_or_for_another_batch_size():
    packed = settings_for([300] * 100, sb.Packed(512))
    assert min(setting.waste for setting in packed) < packed[0].waste - 0.3
    assert best_of(packed) is packed[0]
    padded = settings_for(LENGTHS[:64], sb.Padded(batch_size=32, slack=0))
    assert min(setting.waste for setting in padded) < padded[0].waste - 0.1
    assert best_of(padded) is padded[0]


def test_a_neighbour_that_the_samples_do_not_fit_is_left_out():
    assert [setting.strategy.capacity for setting in settings_for(LENGTHS, sb.Packed(256, rows=2))] == [256, 512, 256]


def test_padded_tokens_are_offered_packing(demo):
    assert best_of(settings_for(demo["tokens"][0], sb.Padded(4096))).strategy == sb.Packed(512, rows=8)


def test_neighbours_keep_the_repeats_that_a_plan_was_given():
    repeats = np.resize([0, 0.5, 2.5], len(LENGTHS))
    settings = settings_for(LENGTHS, sb.Packed(512, rows=2), repeats=repeats)
    for setting in settings[1:]:
        assert setting.stats == sb.plan(LENGTHS, setting.strategy, repeats=repeats).stats
