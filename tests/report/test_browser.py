"""The page as Chromium shows it."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import snugbatch as sb

HOSTILE = "</pre></style><script>alert(1)</script><img src=x.png onerror=alert(2)>\" '{{ 7*7 }} &amp;"
HOSTILE_NAME = "<img src=x onerror=alert(3)>\"'$(x)"

# Left, top, right and bottom of each match, as shares of its nearest ancestor of the given kind.
BOXES = """(nodes, within) => nodes.map(node => {
    const box = node.getBoundingClientRect(), whole = node.parentElement.closest(within).getBoundingClientRect();
    const x = edge => (edge - whole.left) / whole.width, y = edge => (edge - whole.top) / whole.height;
    return [x(box.left), y(box.top), x(box.right), y(box.bottom)];
})"""


def boxes(locator, within):
    return np.array(locator.evaluate_all(BOXES, within)).reshape(-1, 4)


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


@pytest.mark.parametrize("kind", ["tokens", "pairs", "photos", "lines", "records"])
def test_each_kind_has_the_verdict_first_and_fits_a_phone(demo, show, kind):
    report = sb.Report(*demo[kind], world_size=2)
    for width in (1100, 360):
        page = show(report.html, width)
        sections = page.locator("section").evaluate_all("nodes => nodes.map(node => node.id)")
        assert sections == ["verdict", "sizes", "batches", "nearby", "problems"]
        assert page.inner_text("#steps .figure") == str(len(report.plan))
        assert "plain random batches" in page.inner_text("#waste")
        assert page.locator(".batch").count() in (3, 4)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert not scrolls_sideways(page)


def test_packed_rows_are_drawn_as_the_model_gets_them(demo, show):
    data, strategy = demo["tokens"]
    report = sb.Report(data, strategy)
    batch = data.collate(report.plan.batch(0))
    rows = show(report.html).locator(".batch").first.locator(".row").all()
    assert len(rows) == len(batch["labels"])
    for row, labels, positions in zip(rows, batch["labels"], batch["position_ids"], strict=True):
        pieces = (boxes(row.locator(".piece"), ".row")[:, [0, 2]] * strategy.capacity).round().astype(int)
        assert pieces[:, 0].tolist() == np.flatnonzero(positions == 0)[: len(pieces)].tolist()
        trained = np.arange(strategy.capacity) < pieces[-1, 1]
        for start, end in (boxes(row.locator(".piece i"), ".row")[:, [0, 2]] * strategy.capacity).round().astype(int):
            trained[start:end] = False
        assert trained.tolist() == (labels != -100).tolist()


def test_padded_blocks_show_each_column(demo, show):
    report = sb.Report(demo["pairs"][0], sb.Padded(batch_size=12, slack=0.5))
    batch = report.plan.batch(0)
    blocks = show(report.html).locator(".batch").first.locator(".block").all()
    for block, lengths, padded in zip(blocks, batch.lengths.T, batch.shape, strict=True):
        drawn = (boxes(block.locator(".piece"), ".row")[:, 2] * padded).round()
        assert sorted(drawn.tolist()) == sorted(lengths.tolist())


def test_photos_are_framed_where_the_loader_crops_them(demo, show):
    data = demo["photos"][0]
    report = sb.Report(data, sb.AspectBuckets(256, 6, shapes=[(256, 256)]))
    batch = data.collate(report.plan.batch(0))
    drawn = show(report.html).locator(".batch").first
    corners = boxes(drawn.locator(".frame i"), "div")[:, :2] * batch["original_sizes"]
    assert batch["crop_offsets"].max() > 20
    np.testing.assert_allclose(corners, batch["crop_offsets"], atol=1.5)
    assert drawn.locator("figcaption span").all_inner_texts() == batch["captions"]


def test_lines_stand_over_their_labels(demo, show):
    data, strategy = demo["lines"]
    report = sb.Report(data, strategy)
    drawn = show(report.html).locator(".batch").first
    widths = drawn.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    lines = [data[index] for index in report.plan.batch(0).indices]
    shown = zip(drawn.locator("figcaption").all_inner_texts(), widths, strict=True)
    assert sorted(shown) == sorted((line["label"], line["width"]) for line in lines)


def test_losses_are_counted_and_can_be_listed(tmp_path, show):
    source = tmp_path / "ids.jsonl"
    source.write_text("".join(json.dumps({"tokens": [7] * length}) + "\n" for length in (1, 5, 11, 6)) + "{broken\n")
    with pytest.warns(UserWarning):
        data = sb.Tokens.build(source, tmp_path / "store", skip_bad=True)
    page = show(sb.Report(data, sb.Packed(8, min_length=2, overlong="truncate")).html)
    assert page.inner_text("#lost .figure") == "3"
    truncated = page.locator(".loss", has_text="truncated")
    assert "losing 3 " in truncated.inner_text()
    assert "ids.jsonl" not in truncated.inner_text()  # Only one list is open at first.
    truncated.locator("summary").click()
    assert "ids.jsonl:3" in truncated.inner_text()
    assert "ids.jsonl:5" in page.inner_text("#problems")


def hostile_tokens(folder, store):
    (folder / f"{HOSTILE_NAME}.jsonl").write_text(json.dumps({"text": HOSTILE}) + "\n" + json.dumps({HOSTILE_NAME: 1}))
    return sb.Tokens.build(folder, store, tokenizer="bytes", skip_bad=True), sb.Packed(128)


def hostile_pairs(folder, store):
    source, target = folder / f"{HOSTILE_NAME}.en", folder / "target.es"
    source.write_text(f"{HOSTILE}\n")
    target.write_text("x" * 3000 + "\n")
    return sb.Pairs.build(source, target, store), sb.Padded(64)


def hostile_photos(folder, store):
    Image.new("RGB", (90, 64)).save(folder / f"{HOSTILE_NAME}.png")
    (folder / f"{HOSTILE_NAME}.txt").write_text(HOSTILE)
    (folder / f"bad{HOSTILE_NAME}.png").write_text("no image")
    return sb.Images.build(folder, store, skip_bad=True), sb.AspectBuckets(64, 2)


def hostile_lines(folder, store):
    Image.new("L", (90, 32)).save(folder / "line.png")
    (folder / f"{HOSTILE_NAME}.txt").write_text(f"line.png\t{HOSTILE}\n{HOSTILE_NAME}.png\tgone\n")
    return sb.Lines.build(folder / f"{HOSTILE_NAME}.txt", store, skip_bad=True), sb.Padded(batch_size=2)


@pytest.mark.filterwarnings("ignore::snugbatch.core.problems.DataWarning")
@pytest.mark.parametrize("make", [hostile_tokens, hostile_pairs, hostile_photos, hostile_lines])
def test_captions_labels_and_file_names_stay_text(tmp_path, show, make):
    (tmp_path / "in").mkdir()
    page = show(sb.Report(*make(tmp_path / "in", tmp_path / HOSTILE_NAME)).html, 360)
    assert HOSTILE in page.inner_text("#batches")
    assert page.inner_text("h1") == HOSTILE_NAME
    assert page.locator("script, [onerror], img:not([src^='data:'])").count() == 0
    assert not scrolls_sideways(page)


def test_photos_that_have_gone_spoil_only_their_frames(demo, show, tmp_path):
    data, strategy = demo["photos"]
    shutil.copytree(data.root, tmp_path / "photos")
    gone = data[int(sb.plan(data, strategy).batch(0).indices[0])]["path"]
    (tmp_path / "photos" / gone).unlink()
    page = show(sb.Report(sb.Images(data.path, root=tmp_path / "photos"), strategy).html)
    assert page.locator(".failure").count() == 1
    assert "cannot be read" in page.inner_text(".failure")
    assert page.locator(".frame img").count() == page.locator(".frame").count() - 1


def test_a_notebook_gets_the_page_in_a_frame_of_its_own(demo, show):
    report = sb.Report(*demo["photos"])
    page = show(f'<meta charset="utf-8"><h1>Notebook</h1>{report._repr_html_()}')
    assert page.frame_locator("iframe").locator("#steps .figure").inner_text() == str(len(report.plan))
    assert page.locator("h1").all_inner_texts() == ["Notebook"]
    assert page.evaluate("getComputedStyle(document.body).maxWidth") == "none"


def test_a_waveform_is_drawn_to_scale_with_its_transcript(show, tmp_path):
    loud_then_quiet = np.repeat([0.5, 0.05], 4000) * np.tile([1, -1], 4000)
    clips = [{"array": samples, "sampling_rate": 8000} for samples in (loud_then_quiet, np.array([0.5] * 4000))]
    fields = {"labels": sb.fields.Text(tokenizer="bytes"), "audio": sb.fields.Audio(sample_rate=8000)}
    records = [{"audio": clip, "labels": text} for clip, text in zip(clips, [HOSTILE, "half"], strict=True)]
    page = show(sb.Report(sb.Records.build(records, tmp_path / "store", fields=fields), sb.Padded("2s")).html, 360)
    assert page.locator(".waves .words").all_inner_texts() == [HOSTILE, "half"]
    assert "padded to 1.00 s; 25.0% padding" in page.inner_text(".batch h3") and not scrolls_sideways(page)
    assert boxes(page.locator(".waves svg"), ".row")[:, 2] == pytest.approx([1, 0.5], abs=0.01)
    inside = "path => [[250, 10], [750, 10], [750, 50]].map(([x, y]) => path.isPointInFill(new DOMPoint(x, y)))"
    assert page.locator(".waves path").first.evaluate(inside) == [True, False, True]
