"""`show`, the report, and a store that was built earlier."""

import re

import numpy as np
import pytest

import snugbatch as sb
from tests.vision.released_store import FIXTURE
from tests.vision.tiny import picture, processor, write_dialogues


def test_show_puts_each_image_in_its_place(store, cli, monkeypatch):
    arguments = "show", store("qwen2_vl").path, "--sample", 2
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert "Is <|vision_start|>[tall.jpg, 17×40, 10 tokens]<|vision_end|> like " in cli(*arguments).out
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    drawn = re.split(r"\[\w+\.\w+, \d+×\d+, \d+ tokens\]", cli(*arguments).out)
    assert [text.count("▀") for text in drawn] == [0, 12 * 14, 5 * 2, 28 * 6]


@pytest.mark.parametrize("flags", [[], ["--batch-size", 6, "--budget", 4096, "--slack", 1]])
def test_the_report_draws_them_even_if_one_has_gone(build, tmp_path, cli, flags):
    path = write_dialogues(tmp_path / "in")
    data = build(path, root=None).select([2])
    (path.parent / "tiny.png").unlink()
    assert cli("plan", data.path, "--html", tmp_path / "all.html", *flags).status == 0
    assert (tmp_path / "all.html").read_text("utf-8").count('alt="an image of sample') == 6

    sb.Report(data, sb.plan(data, sb.Packed(512))).save(tmp_path / "one.html")
    lefts = re.findall(r'class="inset" style="left:([\d.]+)%', (tmp_path / "one.html").read_text("utf-8"))
    starts = [100 * image["start"] / data.sizes()[0] for image in data.describe(0)["images"]]
    assert list(map(float, lefts)) == pytest.approx(starts, abs=0.1)


def test_a_released_store_opens_whole():
    data = sb.Tokens(FIXTURE / "store", root=FIXTURE)
    images = [picture(24, 16), picture(9, 20)]
    assert [image.tobytes() for image in data[0]["images"]] == [image.tobytes() for image in images]
    assert [data.decode(sample["tokens"][sample["loss_mask"]]) for sample in data] == ["No<|im_end|>", "Yes<|im_end|>"]
    batch, expected = sb.Loader(data, sb.Packed(256))[0], processor("qwen2_vl").image_processor(images)
    assert all(np.array_equal(batch[key], expected[key]) for key in ("pixel_values", "image_grid_thw"))
    assert batch["mm_token_type_ids"].sum() == 8
