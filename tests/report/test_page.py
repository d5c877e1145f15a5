"""What a report takes, and how large it can grow."""

import json
import sys

import matplotlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import snugbatch as sb
from snugbatch.report.verdict import figures, in_words

LIMIT = 5_000_000
pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.core.problems.DataWarning")


def size_of(report):
    return len(report.html.encode())


def test_the_command_writes_the_page_that_python_makes(demo, cli, tmp_path):
    data, strategy = demo["tokens"]
    ran = cli("plan", data.path, "--pack", 512, "--rows", 4, "--json", "--html", tmp_path / "new/report.html")
    report = sb.Report(data, strategy)
    assert ran.json["steps"] == len(report.plan)
    assert (tmp_path / "new/report.html").read_text("utf-8") == report.html


def test_a_finished_plan_gives_the_same_page_whatever_the_users_chart_style(demo):
    data, strategy = demo["pairs"]
    with matplotlib.rc_context({"axes.facecolor": "red"}):
        from_plan = sb.Report(data, sb.plan(data, strategy, world_size=3, seed=5))
        assert matplotlib.rcParams["axes.facecolor"] == "red"
    assert from_plan.html == sb.Report(data, strategy, world_size=3, seed=5).html


def test_a_plan_takes_no_options_and_must_be_of_the_data():
    plan = sb.plan([3, 4], sb.Packed(8))
    with pytest.raises(TypeError, match=r"already made; pass seed to snugbatch\.plan"):
        sb.Report([3, 4], plan, seed=1)
    with pytest.raises(ValueError, match="the plan is of 2 samples, but the data has 3"):
        sb.Report([3, 4, 5], plan)


@pytest.mark.parametrize("module", ["jinja2", "matplotlib"])
def test_a_missing_extra_is_named_before_anything_is_printed(demo, cli, monkeypatch, tmp_path, module):
    monkeypatch.setitem(sys.modules, module, None)
    ran = cli("plan", demo["tokens"][0].path, "--html", tmp_path / "report.html")
    assert (ran.status, ran.out) == (2, "")
    assert 'pip install "snugbatch[report]"' in ran.err


class Outsider:
    """A dataset by the protocol alone."""

    fingerprint = "outsider"
    size_columns = ("<audio>", "words")

    def __len__(self):
        return 50

    def sizes(self, *, seed=0, epoch=0):
        return np.arange(100).reshape(50, 2)

    def repeats(self):
        return None

    def collate(self, batch):
        raise AssertionError("a report reads no sample of a kind that it cannot draw")


def test_other_peoples_datasets_are_drawn_from_their_sizes():
    assert "Samples by &lt;audio&gt;" in sb.Report(Outsider(), sb.Padded(400)).html
    wrapped = sb.wrap(["a", "b", "c"], [5, 3, 6], Outsider.collate)
    assert 'title="sample 2: 6"' in sb.Report(wrapped, sb.Packed(8)).html


def test_a_mix_shows_its_parts_and_reads_from_each(tmp_path):
    parts = [sb.Tokens.build([word] * 4, tmp_path / word[:2], tokenizer="bytes") for word in ("apples", "oranges")]
    html = sb.Report(sb.Mix(parts, [0.75, 0.25], by="samples"), sb.Padded(batch_size=1), shuffle=False).html
    assert all(text in html for text in (">apples<", ">oranges<", "75.0%", "25.0%"))


@settings(max_examples=25)
@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 7, 64, 65, 900]), max_size=12),
    strategy=st.sampled_from(
        [
            sb.Packed(64, rows=3, overlong="skip", tail="fill", min_length=0),
            sb.Packed(1, method="concat", rows=50),
            sb.Packed(2**40),
            sb.Padded(64, overlong="truncate", multiple_of=64, min_length=0),
            sb.Padded(batch_size=1, same_size=True),
            sb.AspectBuckets(64, 1, max_crop=0),
        ]
    ),
    ranks=st.sampled_from([1, 5]),
    repeats=st.sampled_from([None, 0.0, 0.5, 2.5]),
)
def test_any_sizes_give_a_page(lengths, strategy, ranks, repeats):
    sizes = np.array(lengths, np.int64)
    if isinstance(strategy, sb.AspectBuckets):
        sizes = np.column_stack([sizes, sizes[::-1]]) + 1
    report = sb.Report(sizes, strategy, world_size=ranks, repeats=None if repeats is None else [repeats] * len(sizes))
    assert f'<p class="figure">{len(report.plan):,}</p>' in report.html
    assert ("This epoch has no batch" in report.html) == (len(report.plan) == 0)


def test_random_batches_of_photos_are_charged_for_a_square_crop_or_for_padding():
    sizes = [(200, 100), (100, 200)] * 64
    plan = sb.plan(sizes, sb.AspectBuckets(128, 32, shapes=[(128, 64), (64, 128)]))
    lines = dict(in_words(figures(sizes, plan), plan))
    assert lines["crop"] == "0.0% of an image on average (plain random batches, cropped square: 50.0%)"
    assert lines["waste"] == "0.0% (plain random batches, padded instead: 50.0%)"


def test_samples_that_sit_an_epoch_out_are_counted_apart_from_skipped_ones():
    sizes = [4, 4, 4, 0]
    found = figures(sizes, sb.plan(sizes, sb.Packed(8), repeats=[0, 1, 2, 1]))
    assert (found["not_drawn"], found["skipped"], found["repeated"]) == (1, 1, 1)


def test_huge_rows_with_restless_masks_stay_small(tmp_path):
    flickering = np.tile(np.array([5, -5], np.int32), 100_000)
    records = [{"tokens": ids} for ids in [flickering] * 2 + [flickering[:8]] * 30_000]
    data = sb.Tokens.build(records, tmp_path / "store")
    for strategy in (sb.Packed(250_000, rows=64), sb.Packed(2048, rows=32, method="concat"), sb.Padded(2**20)):
        assert size_of(sb.Report(data, strategy)) < LIMIT / 2


def test_many_problems_are_counted_and_the_first_listed(tmp_path):
    source = tmp_path / ("&" * 200 + ".jsonl")
    source.write_text('{"tokens": [1, 2]}\n' + '{"tokens": []}\n' * 20_000)
    report = sb.Report(sb.Tokens.build(source, tmp_path / "store", skip_bad=True), sb.Packed(8))
    assert "20,000 bad records skipped" in report.html
    assert "These are the first 200" in report.html
    assert size_of(report) < LIMIT / 2


def test_noisy_photos_with_giant_captions_stay_small(tmp_path):
    (tmp_path / "photos").mkdir()
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 2, (320, 320, 3), np.uint8) * 255)
    noise.save(tmp_path / "photos/noise.png", compress_level=0)
    (tmp_path / "photos/metadata.jsonl").write_text(json.dumps({"file_name": "noise.png", "text": '"\x01' * 10**6}))
    (tmp_path / "photos/multiply.txt").write_text("300")
    report = sb.Report(sb.Images.build(tmp_path / "photos", tmp_path / "store"), sb.AspectBuckets(256, 100))
    assert report.html.count("data:image/jpeg") == 36
    assert "\x01" not in report.html
    assert size_of(report) < LIMIT / 2
