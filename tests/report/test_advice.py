"""The verdict counts all that alters a sample, and following the advice mends it."""

import json
import re
import shlex

import numpy as np
import pytest
from PIL import Image

import snugbatch as sb
from snugbatch.report.texts import clipped
from tests.report.test_browser import HOSTILE_NAME, boxes, scrolls_sideways

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.core.problems.DataWarning")
KEEP = "Keep your settings"


def tokens_of(lengths, out):
    source = out.with_suffix(".jsonl")
    source.write_text("".join(json.dumps({"tokens": [7] * length}) + "\n" for length in lengths))
    return sb.Tokens.build(source, out)


def advised_flags(page, about):
    return shlex.split(" ".join(page.locator("#advice li", has_text=about).locator("code").all_inner_texts()))


def worst_cases(page, name):
    return page.locator(".loss", has=page.locator(".name", has_text=name)).locator("td.path").all_text_contents()


def test_settings_are_kept_only_where_nothing_is_amiss(tmp_path, show):
    page = show(sb.Report(tokens_of([4] * 40, tmp_path / "even"), sb.Packed(8)).html)
    assert (page.inner_text("#advice"), page.inner_text("#lost .figure")) == (f"{KEEP}.", "0")


def test_squeezed_lines_are_named_and_the_advised_build_has_none(tmp_path, show, cli):
    for width in (60, 700, 1403, 900):
        Image.new("L", (width, 32), 200).save(tmp_path / f"{width}.png")
    (tmp_path / "lines.tsv").write_text("".join(f"{width}.png\tabc\n" for width in (60, 700, 1403, 900)))
    data = sb.Lines.build(tmp_path / "lines.tsv", tmp_path / "store", max_width=512)
    page = show(sb.Report(data, sb.Padded(1024)).html)
    assert KEEP not in page.content() and page.inner_text("#lost .figure") == "3"
    assert [re.search(r"\d+\.png", place)[0] for place in worst_cases(page, "squeezed")] == [
        "1403.png",
        "900.png",
        "700.png",
    ]
    assert page.locator(".loss img:visible").count() == 3
    assert "longest 1,403" in page.inner_text("#sizes") and "squeezed from 1,403 to 512" in page.inner_text("#batches")

    flags = advised_flags(page, "squeezed")
    assert cli("build", "lines", tmp_path / "lines.tsv", "-o", data.path, *flags[:3]).status == 0
    assert cli("plan", data.path, *flags[3:], "--json").json["squeezed"] == 0


@pytest.mark.parametrize(
    ("strategy", "flags", "name"),
    [
        (sb.Packed(16, overlong="split", multiple_of=4), ["--multiple-of", 4], "split"),
        (sb.Packed(64, max_length=16, overlong="truncate"), [], "truncated"),
        (sb.Padded(32, max_length=16, overlong="skip", multiple_of=8), ["--multiple-of", 8], "too long"),
    ],
)
def test_overlong_samples_are_counted_and_the_advised_limits_hold_them(tmp_path, show, cli, strategy, flags, name):
    data = tokens_of([5, *range(20, 40), 301, 6], tmp_path / "store")
    page = show(sb.Report(data, strategy).html)
    assert KEEP not in page.content() and page.inner_text("#lost .figure") == "21"
    assert [place.rpartition(":")[2] for place in worst_cases(page, name)][:3] == ["22", "21", "20"]
    found = cli("plan", data.path, *flags, *advised_flags(page, "overlong sample"), "--json").json
    assert (found["skipped"], found["truncated"], found["split"]) == (0, 0, 0)


def test_a_sample_that_suffers_twice_counts_once_and_lone_photos_are_named(tmp_path, show):
    (tmp_path / "in").mkdir()
    for name, size in {"a": (64, 64), "b": (64, 64), "tiny": (40, 10), "wide": (200, 100), "c": (64, 64)}.items():
        Image.new("RGB", size).save(tmp_path / f"in/{name}.png")
    data = sb.Images.build(tmp_path / "in", tmp_path / "store")
    report = sb.Report(data, sb.AspectBuckets(64, 2, shapes=[(64, 64)]))
    page = show(report.html)
    assert page.inner_text("#lost .figure") == "2" and "over max_crop: 2; enlarged: 1" in page.inner_text("#lost")
    assert [place.rpartition("/")[2] for place in worst_cases(page, "over max_crop")] == ["tiny.png", "wide.png"]
    [lone] = [batch.indices[0] for batch in report.plan.batches() if len(batch) == 1]
    assert worst_cases(page, "alone") == [data.place(lone)[0]]
    assert "1 batch of 3 would hold one image" in page.inner_text("#advice")
    assert re.fullmatch(r"5\s+guessed\s+by the build: a caption from the file's name\s*", page.inner_text(".account"))


def test_unread_fields_are_in_the_verdict_as_text_and_a_url_changes_nothing(tmp_path, show):
    fields = {"text": sb.fields.Text(tokenizer="bytes")}
    data = sb.Records.build([{"text": "abcd", HOSTILE_NAME: 1}] * 6, tmp_path / "store", fields=fields)
    data.upload(url := f"memory://{tmp_path.name}/store")
    verdicts = []
    for opened in (data, sb.open_store(url, cache=tmp_path / "cache")):
        page = show(sb.Report(opened, sb.Padded(8)).html, 360)
        assert HOSTILE_NAME in page.inner_text(".account") and advised_flags(page, "did not read") == [
            "--field",
            "NAME",
        ]
        assert page.locator("[onerror]").count() == 0 and not scrolls_sideways(page)
        assert page.inner_text("h1") == "store" and str(opened.path) in page.inner_text("#command")
        verdicts.append(page.inner_text("#verdict"))
    assert verdicts[0] == verdicts[1]


def test_preference_pairs_are_charged_for_both_rows(tmp_path, show, cli):
    records = [
        {"prompt": "Q: ", "chosen": "yes " * 9, "rejected": "no"},
        {"prompt": "Q: ", "chosen": "a", "rejected": "bb"},
    ]
    data = sb.Preferences.build(records, tmp_path / "store", tokenizer="bytes", eos=False)
    report = sb.Report(data, sb.Padded(batch_size=2))
    mask, page = data.collate(report.plan.batch(0))["attention_mask"], show(report.html)
    assert page.inner_text("#waste .figure") == f"{1 - mask.mean():.1%}"
    drawn = (boxes(page.locator(".block .piece"), ".row")[:, 2] * mask.shape[1]).round()
    assert sorted(drawn) == sorted(mask.sum(axis=1))
    assert page.locator(".quotes li").last.locator(".trained").all_inner_texts() == ["a", "bb"]

    page = show(sb.Report(data, sb.Padded(40, overlong="truncate")).html)
    assert cli("plan", data.path, *advised_flags(page, "overlong sample"), "--json").json["truncated"] == 0


def test_the_batch_that_wastes_most_is_drawn_and_all_to_one_scale(show):
    lengths = [100] * 20 + [50, 5] + [400] * 20
    report = sb.Report(lengths, sb.Padded(batch_size=2, slack=0))
    [worst] = [batch.step for batch in report.plan.batches() if 5 in batch.lengths]
    page = show(report.html)
    assert page.inner_text(".batch h3:has-text('wastes most')").startswith(f"Step {worst},")
    padded = [int(re.search(r"padded to (\d+)", title)[1]) for title in page.locator(".batch h3").all_inner_texts()]
    assert boxes(page.locator(".block"), "figure")[:, 2] == pytest.approx(np.divide(padded, max(padded)), abs=0.01)


def test_only_a_long_tail_gets_a_log_scale():
    tail = np.random.default_rng(0).lognormal(4, 1.2, 5000).clip(1, None).astype(int)
    assert "sizes and counts on a log scale" in sb.Report(tail, sb.Padded(batch_size=8)).html
    assert "log scale" not in sb.Report(np.arange(1, 600), sb.Padded(batch_size=8)).html


@pytest.mark.parametrize("strategy", [sb.Packed(16, method="concat"), sb.Padded(200, overlong="truncate")])
def test_no_character_is_broken_at_a_cut(tmp_path, strategy):
    html = sb.Report(sb.Tokens.build(["猫" * 300] * 3, tmp_path / "store", tokenizer="bytes"), strategy).html
    assert "猫猫猫" in html and "\ufffd" not in html


@pytest.mark.parametrize("letter", ["e\u0323\u0302", "👩🏽\u200d🔬", "कि"])
@pytest.mark.parametrize("most", [30, 31, 32, 33])
def test_a_shortened_text_keeps_letters_whole(letter, most):
    assert clipped(letter * 100, most).replace(letter, "") == " … "


def test_a_mix_shows_the_shares_that_each_step_has(tmp_path, show):
    mix = sb.Mix({HOSTILE_NAME: tokens_of([3] * 30, tmp_path / "a"), "b": tokens_of([9] * 10, tmp_path / "b")})
    report = sb.Report(mix, sb.Packed(18))
    page = show(report.html)
    for column, batch in zip(page.locator("#shares > div > div").all(), report.plan.batches(), strict=True):
        shares = np.bincount(batch.indices >= 30, batch.lengths.ravel()) / batch.lengths.sum()
        drawn = boxes(column.locator("i"), "div")
        assert drawn[:, 3] - drawn[:, 1] == pytest.approx(shares[shares > 0], abs=0.01)
    assert HOSTILE_NAME in page.inner_text("#parts") and page.locator("[onerror]").count() == 0


def test_a_stream_shows_its_phases_its_repeats_and_its_cuts(tmp_path, show, cli):
    web, code = tokens_of([4] * 500 + [20, 90], tmp_path / "web"), tokens_of([8] * 10, tmp_path / "code")
    phases = [
        sb.Phase(30, sb.Packed(16, overlong="truncate"), weights={HOSTILE_NAME: 3, "code": 1}),
        sb.Phase(10, sb.Packed(32, overlong="truncate"), weights={HOSTILE_NAME: 1}),
    ]
    stream = sb.Stream({HOSTILE_NAME: web, "code": code}, phases, workers=0)
    state, page = stream.state_dict(), show(sb.Report.from_stream(stream).html, 360)
    assert stream.state_dict() == state
    assert (page.inner_text("#steps .figure"), page.inner_text("#lost .figure")) == ("40", "2")
    expected = [[0, 0, 0.75, 0.75], [0, 0.75, 0.75, 1], [0.75, 0, 1, 1]]
    np.testing.assert_allclose(boxes(page.locator("#shares i"), "#shares > div"), expected, atol=0.01)
    assert [place.rpartition("/")[2] for place in worst_cases(page, "truncated")] == ["web.jsonl:502", "web.jsonl:501"]
    assert "1 source more than once, up to 1.5 times" in page.inner_text("#advice")
    assert page.locator(".batch").count() == 2 and page.locator("[onerror]").count() == 0 and not scrolls_sideways(page)

    assert cli("plan", code.path, "--pack", 16, "--updates", 3, "--html", tmp_path / "run.html").status == 0
    assert KEEP in (tmp_path / "run.html").read_text("utf-8")
    page = show(
        sb.Report.from_stream(sb.Stream({"code": code}, [sb.Phase(2, sb.Packed(12, method="concat"))], workers=0)).html
    )
    assert page.inner_text("#lost .figure") == "0+" and "split" not in page.inner_text(".absent")
    with pytest.raises(TypeError, match="a stream has its own strategies"):
        sb.Report(stream, sb.Packed(8))
    with pytest.raises(TypeError, match="is no Stream"):
        sb.Report.from_stream(web)


def test_sound_is_charted_in_seconds_and_both_figures_for_balance_agree(tmp_path, show):
    clips = [{"audio": {"array": np.zeros(length), "sampling_rate": 8000}} for length in range(400, 16_001, 400)]
    data = sb.Records.build(clips, tmp_path / "store", fields={"audio": sb.fields.Audio(sample_rate=8000)})
    report = sb.Report(data, sb.Padded(batch_size=2), world_size=4)
    page = show(report.html)
    assert "shortest 0.05 s" in page.inner_text("#sizes") and "attention" not in page.inner_text("main")
    assert page.inner_text("#balance .figure") == f"{report.plan.stats.idle:.1%}"
    balanced = sb.plan(data, sb.Padded(batch_size=2, balance=True), world_size=4).stats.idle
    assert f"would make that {balanced:.1%}" in page.inner_text("#balance")
    assert f"{balanced:.1%}" in page.inner_text(".settings tr:has-text('balance=True')")


def test_a_higher_max_crop_leaves_fewer_images_alone_as_advised():
    sizes = np.column_stack([np.geomspace(300, 1200, 12).astype(int), np.full(12, 600)])
    tight, loose = (sb.Report(sizes, sb.AspectBuckets(256, 4, multiple_of=8, max_crop=crop)) for crop in (0.02, 0.3))
    assert "would hold one image" in tight.html and "would hold one image" not in loose.html


def test_sound_is_listed_and_advised_in_seconds(tmp_path, show, cli):
    clips = [{"audio": {"array": np.ones(length), "sampling_rate": 8000}} for length in (4000, 12_000)]
    fields = {"audio": sb.fields.Audio(sample_rate=8000)}
    data = sb.Records.build(clips, tmp_path / "store", fields=fields)
    strategy = sb.Padded(9001, overlong="truncate")
    page = show(sb.Report(data, strategy).html)
    assert all(words in page.inner_text("main") for words in ("1.50 s", "loses 0.37 s", "losing 0.37 s"))
    assert advised_flags(page, "overlong") == ["--budget", "2s"]
    assert "truncated" not in cli("plan", data.path, *advised_flags(page, "overlong")).out
    _program, *words = shlex.split(page.inner_text("#command"))
    assert "1.1251s" in words and "budget='1.1251s'" in cli(*words).out
    assert json.loads(cli(*words, "--json").out)["tokens_cut"] == 12_000 - 9001
    page = show(sb.Report.from_stream(sb.Stream({"speech": data}, [sb.Phase(2, strategy)])).html)
    assert "1.50 s" in page.inner_text("main") and advised_flags(page, "overlong") == ["--budget", "2s"]
