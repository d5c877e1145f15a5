import json

import pytest
from PIL import Image

import snugbatch as sb
from snugbatch.inputs.splits import SplitChoice


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".png"):
            Image.new("RGB", (32, 32), (len(name), 0, 0)).save(folder / name)
        else:
            (folder / name).write_text(json.dumps({"text": name}) + "\n")
    return folder


def texts(data):
    return [data.decode(sample["tokens"]) for sample in data]


@pytest.mark.parametrize(
    ("split", "chosen", "others"),
    [
        ("train", "contest.txt extra.txt train.txt", "test.txt wiki.valid.raw dev2.txt"),
        ("train", "data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"),
        ("train", "train/test_cases.txt train_test_split/train.txt", "val/train.txt train_test_split/test.txt"),
        ("train", "a.txt unit_test.txt", ""),
        ("train", "trainset.txt trainData.txt", "testset.txt devData.txt"),
        ("validation", "dev-clean/a.txt val2017/a.txt", "train.txt test.txt extra.txt"),
        ("test_sft", "test_sft-00000.parquet", "test_gen-00000.parquet train_sft-00000.parquet"),
        ("unsupervised", "unsupervised.txt", "train.txt"),
        ("all", "all.txt test.txt train.txt", ""),
    ],
)
def test_names_decide_the_split(split, chosen, others):
    assert SplitChoice(split).among("folder", chosen.split() + others.split()) == chosen.split()


def test_a_folder_gives_its_training_split_and_names_the_rest(tmp_path):
    folder = write(tmp_path / "in", "train.jsonl", "more.jsonl", "test.jsonl", "dev/a.jsonl")
    with pytest.warns(UserWarning, match="left out 'dev', 'test.jsonl' as held-out data"):
        train = sb.Tokens.build(folder, tmp_path / "train", tokenizer="bytes")
    assert texts(train) == ["more.jsonl", "train.jsonl"]
    assert texts(sb.Tokens.build(folder, tmp_path / "dev", like=train, split="validation")) == ["dev/a.jsonl"]
    assert len(sb.Tokens.build(folder, tmp_path / "all", like=train, split="all")) == 4
    assert len(sb.Tokens.build(folder / "*", tmp_path / "matched", like=train)) == 4
    with pytest.raises(sb.DataError, match="named for the split 'tset'; pass one of 'test', 'train', 'validation'"):
        sb.Tokens.build(folder, tmp_path / "none", like=train, split="tset")
    with pytest.raises(ValueError, match="these inputs are read whole"):
        sb.Tokens.build(folder / "*", tmp_path / "none", like=train, split="test")


@pytest.mark.parametrize(
    ("taken", "said"),
    [
        (["train.jsonl", "validated.jsonl"], "but took 'validated.jsonl', which must not repeat it"),
        (["data.jsonl", "test.jsonl"], "took 'test.jsonl' too, since nothing here is named for training"),
    ],
)
def test_what_is_taken_and_may_be_held_out_is_named(tmp_path, taken, said):
    folder = write(tmp_path / "in", "test.jsonl", *taken)
    with pytest.warns(UserWarning, match=said):
        assert texts(sb.Tokens.build(folder, tmp_path / "train", tokenizer="bytes")) == taken
    assert not sb.Tokens.build(folder, tmp_path / "all", tokenizer="bytes", split="all").problems


@pytest.mark.parametrize("has_metadata", [False, True])
def test_folders_of_photos_have_splits(tmp_path, has_metadata):
    photos = ["crash_test_dummy.png", "train/a.png", "test/bb.png"]
    folder = write(tmp_path / "in", *photos)
    if has_metadata:
        (folder / "metadata.csv").write_text("file_name,text\n" + "".join(f"{name},{name}\n" for name in photos))
    else:
        for name in photos:
            (folder / name).with_suffix(".txt").write_text(name)
    with pytest.warns(UserWarning, match="left out 'test' as held-out data"):
        train = sb.Images.build(folder, tmp_path / "train")
    assert [sample["caption"] for sample in train] == photos[:2]
    assert len(train.problems) == 1
    test = sb.Images.build(folder, tmp_path / "test", split="test")
    assert [sample["caption"] for sample in test] == photos[2:]


def test_one_list_of_the_files_of_several_splits_is_refused(tmp_path):
    folder, names = tmp_path / "in", ["train/a.png", "test/b.png"]
    for name in names:
        (folder / name).parent.mkdir(parents=True)
        Image.new("RGB", (9, 9)).save(folder / name)
    (folder / "metadata.jsonl").write_text("\n".join(json.dumps({"file_name": name}) for name in names))
    chosen = {"image": sb.fields.Image("file_name")}
    with pytest.raises(sb.DataError, match=r"several splits: they name 'test/b.png', 'train/a.png'.* split='all'"):
        sb.Records.build(folder, tmp_path / "store", fields=chosen)
    assert len(sb.Records.build(folder, tmp_path / "store", fields=chosen, split="all")) == 2
    assert len(sb.Records.build(folder / "metadata.jsonl", tmp_path / "named", fields=chosen)) == 2


def test_a_folder_of_lines_whose_labels_merge_its_splits_is_refused(tmp_path):
    folder = write(tmp_path / "in", "train/a.png", "test/bb.png")
    (folder / "labels.txt").write_text("train/a.png\ta\ntest/bb.png\tb\n")
    with pytest.raises(sb.DataError, match="several splits: they name"):
        sb.Lines.build(folder, tmp_path / "s")
    assert len(sb.Lines.build(folder, tmp_path / "s", split="all")) == 2


def test_records_that_are_marked_as_several_splits_are_refused(tmp_path):
    records = [{"text": split, "split": split} for split in ("train", "train", "val")]

    def build(out, **options):
        return sb.Tokens.build(records, tmp_path / out, tokenizer="bytes", shard_bytes=1, jobs=1, **options)

    with pytest.raises(sb.DataError, match="several splits: 'split' is 'train', 'val'; keep one with convert="):
        build("a")
    assert len(build("a", convert=lambda record: record if record["split"] == "train" else None)) == 2
    assert len(build("b", split="all")) == len(build("c", keep=["split"])) == 3


def test_a_span_of_sound_or_a_box_of_a_line_is_not_passed_over(tmp_path):
    clip, chosen = {"audio": {"array": [0.1, -0.1] * 800, "sampling_rate": 16_000}}, {"audio": sb.fields.Audio()}
    assert len(sb.Records.build([clip | {"timestamp": 1_700_000_000}], tmp_path / "dated", fields=chosen)) == 1
    with pytest.raises(sb.DataError, match="nothing reads 'timestamp'"):
        sb.Records.build([clip | {"timestamp": [0.01, 0.05]}], tmp_path / "cut", fields=chosen)
    with pytest.raises(sb.DataError, match="nothing reads 'bbox'"):
        sb.Lines.build([{"image": Image.new("L", (40, 40)), "text": "a", "bbox": [0, 0, 9, 9]}], tmp_path / "line")
