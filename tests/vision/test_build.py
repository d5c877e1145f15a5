"""The ways in which records give their images, and what is wrong with some."""

import base64
import json
import shutil
from functools import partial

import pytest
from transformers.image_utils import load_image

import snugbatch as sb
from snugbatch.inputs.images import read_image
from tests.vision.tiny import RECORDS, dialogue, picture, processor, write_dialogues

PLAIN = dialogue("Is <image> like <image>?", "No.", images=["tall.jpg", "square.png"])


def asked(*parts, **more):
    question = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "No."}], **more}


def summed_up(sample):
    return sample["tokens"].tolist(), sample["loss_mask"].tolist(), [image.tobytes() for image in sample["images"]]


def test_every_convention_gives_the_same_sample(build, folder):
    question, names, image = PLAIN["messages"][0]["content"], PLAIN["images"], {"type": "image"}
    tall, square = ((folder / name).read_bytes() for name in names)
    url = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(tall).decode()}"}}
    records = [
        PLAIN,
        {**PLAIN, "images": json.dumps(names)},
        {**PLAIN, "images": [{"bytes": tall, "path": None}, picture(33, 33)]},
        {**PLAIN, "images": [folder / names[0], square]},
        {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "No."}], "image": names},
        {"instruction": question, "output": "No.", "images": names},
        {"images": names, "completion": "No.", "prompt": question},
        asked("Is ", image, " like ", image, "?", images=names),
        asked("Is ", {**image, "index": 1}, " like ", {**image, "index": 0}, "?", images=names[::-1]),
        asked("Is ", url, " like ", {**image, "image": names[1]}, "?"),
        asked("Is <image> like ", {**image, "path": names[1]}, "?", image=names[0]),
    ]
    data = build(records)
    assert [summed_up(sample) for sample in data] == [summed_up(data[0])] * len(records)
    assert not data.problems
    assert not data.summary().get("unused_fields")


def test_a_hugging_face_dataset_keeps_its_images_in_the_store(build, folder, tmp_path):
    import datasets

    images = [{"bytes": (folder / name).read_bytes(), "path": name} for name in PLAIN["images"]]
    table = datasets.Dataset.from_list([{**PLAIN, "images": images}]).cast_column("images", [datasets.Image()])
    table.to_parquet(tmp_path / "train.parquet")
    expected = summed_up(build([PLAIN])[0])
    for given in (table, tmp_path / "train.parquet"):
        assert summed_up(build(given, root=None)[0]) == expected


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
def test_an_image_in_an_answer_carries_no_loss(build, family):
    [sample] = data = build([dialogue("Draw.", "So <image> and so:<image>", images=["wide.png", "tiny.png"])], family)
    assert data.decode(sample["tokens"][sample["loss_mask"]]).strip().partition("<")[0] == "So  and so:"
    assert sample["loss_mask"].sum() <= len(" So  and so:") + 1


def test_a_colour_profile_is_ignored_as_transformers_does(build, outside_data):
    path = outside_data / "photos/000000037777.jpg"
    [image] = build([dialogue("<image>", "A", images=[path])])[0]["images"]
    assert image.tobytes() == load_image(str(path)).tobytes() != read_image(path.read_bytes()).tobytes()


def test_a_template_for_text_alone_gets_the_marks_in_its_text(build):
    template = "{% for m in messages %}<|im_start|>{{ m.role + ':' + m.content }}<|im_end|>{% endfor %}"
    data = build([dialogue("A <image>?", "Yes", images=["tiny.png"])], chat_template=template)
    image = f"<|vision_start|>{'<|image_pad|>' * 4}<|vision_end|>"
    assert data.decode(data[0]["tokens"]) == f"<|im_start|>user:A {image}?<|im_end|><|im_start|>assistant:Yes<|im_end|>"


def test_a_tag_that_names_an_image_file_is_refused_and_html_is_text(build):
    with pytest.raises(sb.DataError, match=r"<img> names the file 'tiny.png'.*write <image>"):
        build([dialogue("<img>tiny.png</img>?", "Yes")])
    data = build([dialogue("<img>absent.png</img>?", "Yes")])
    assert "<img>absent.png</img>" in data.decode(data[0]["tokens"])


def test_all_faults_are_named_in_one_pass(build, tmp_path):
    path = write_dialogues(
        tmp_path / "in",
        [
            dialogue("<image><image>", "A", images=["wide.png"]),
            dialogue("No mark", "A", images=["wide.png"]),
            dialogue("<image>", "A"),
            dialogue("<image><image>", "A", images=["gone.png", "cut.jpg"]),
            dialogue("<image>", "A", images=["train.jsonl"]),
            dialogue("<image>", "A", images=["thread.png"]),
            dialogue("<image>", "A", images=["https://example.invalid/a.png"]),
            dialogue("<image>", "A", images=[None]),
            {"text": "A <image>", "images": ["wide.png"]},
            {"tokens": [40, processor("qwen2_vl").image_token_id]},
            dialogue("<|image_pad|>", "A"),
            RECORDS[0],
        ],
    )
    (path.parent / "cut.jpg").write_bytes((path.parent / "turned.jpg").read_bytes()[:-200])
    picture(402, 2).save(path.parent / "thread.png")
    expected = [
        "has 2 marks for an image, but 'images' has 1 image",
        "has 0 marks for an image, but 'images' has 1 image",
        "has 1 mark for an image, but 'images' has 0 images",
        "'gone.png' is missing; correct the path or --root (root=); also, image 1: 'cut.jpg': the image is cut off",
        "image 0: 'train.jsonl': not an image",
        "image 0: it is 402 x 2, but Qwen takes none beyond 200 to 1",
        "is a URL, and a build fetches nothing",
        "None is not an image",
        "has 'images', but is no dialogue",
        "holds the token '<|image_pad|>', but no image",
        "holds the special token '<|image_pad|>'",
    ]
    with pytest.raises(sb.DataError) as caught:
        build(path, root=None)
    assert [problem.line for problem in caught.value.problems] == list(range(1, 12))
    for problem, words in zip(caught.value.problems, expected, strict=True):
        assert words in problem.message
    with pytest.warns(sb.DataWarning, match="Skipped 11 bad records"):
        [sample] = build(path, root=None, skip_bad=True)
    assert [image.size for image in sample["images"]] == [(60, 25)]


def test_an_image_that_the_template_drops_is_named(build):
    with pytest.raises(sb.DataError, match="has 1 image, but the chat template writes 0 tokens for one"):
        build([dialogue("Draw.", "So: <image>", images=["wide.png"])], "llava")


def test_options_that_do_not_fit(build, tmp_path):
    own = processor("qwen2_vl").tokenizer
    with pytest.raises(sb.DataError, match="this dialogue has an image; pass processor="):
        build([asked({"type": "image"})], processor=None, tokenizer=own)
    for options in ({"tokenizer": own}, {"group": 2}, {"processor": None, "quick": True}):
        with pytest.raises(ValueError, match=r"leave (it )?out"):
            build(RECORDS, **options)
    with pytest.raises(TypeError, match="for text alone, pass tokenizer="):
        build(RECORDS, processor=own)
    with pytest.raises(sb.DataError, match="cannot load a processor"):
        build(RECORDS, processor=tmp_path)
    with pytest.raises(ValueError, match="cannot be exported"):
        build(RECORDS).export(tmp_path / "out.jsonl")


def test_quick_leaves_damage_to_check_and_to_the_loader(build, tmp_path, cli):
    path = write_dialogues(tmp_path / "in")
    (path.parent / "turned.jpg").write_bytes((path.parent / "turned.jpg").read_bytes()[:-200])
    data = build(path, root=None, quick=True)
    with pytest.raises(sb.DataError, match=r"turned\.jpg: the image is cut off"):
        list(sb.Loader(data, sb.Packed(512)))
    ran = cli("check", data.path)
    assert ran.status
    assert "turned.jpg: the image is cut off" in ran.out + ran.err


@pytest.mark.parametrize("quick", [False, True])
def test_images_that_move_or_change_are_noticed(build, tmp_path, quick):
    path, build = write_dialogues(tmp_path / "in"), partial(build, quick=quick)
    data = build(path, root=None)
    (path.parent / "wide.png").touch()
    assert build(path, root=None, overwrite=False).built.unchanged
    with pytest.raises(sb.DataError, match="processor"):
        build(path, "llava", root=None, overwrite=False)

    shutil.copytree(path.parent, tmp_path / "moved")
    picture(60, 26).save(path.parent / "wide.png")
    for use in (lambda: data[0], lambda: build(path, root=None, overwrite=False)):
        with pytest.raises(sb.DataError, match=r"wide\.png: this (image|input) changed"):
            use()
    assert sb.Tokens(data.path, root=tmp_path / "moved")[0]["images"][0].size == (60, 25)


def test_workers_build_the_same_store(build, folder):
    options = {"shard_bytes": 200, "root": None}
    assert build(folder / "train.jsonl", jobs=2, **options).fingerprint == (
        build(folder / "train.jsonl", jobs=1, **options).fingerprint
    )


def test_each_sample_of_a_dialogue_that_reasons_has_the_images_so_far(build):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.reasoning if loop.last }}{{ m.content }}</s>{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    turns = []
    for question in ("Hi", "<image>And this?", "<image>"):
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": "Yes", "reasoning": "Hm"}]
    data = build([{"messages": turns, "images": ["wide.png", "tiny.png"]}], chat_template=template)
    assert [len(sample["images"]) for sample in data] == [0, 1, 2]
    assert data.overlap(data.select([0])).tolist() == [0, 1, 2]
