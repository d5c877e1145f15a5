"""`like`, with each saved store and with today's store from the same call."""

import shutil
from functools import partial
from pathlib import Path

import pytest

import snugbatch as sb
from snugbatch.building.changes import have_same_samples
from snugbatch.storage.store import Store
from tests.saved.builds import BUILDS, UNREAD
from tests.saved.runs import STORES

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")

RELEASE = "405a657"
NAMES = [name for name, build in BUILDS.items() if isinstance(build, partial) and hasattr(build.func, "__self__")]
#: What describes the input, and so is given again.
OF_INPUT = ("features", "skip_bad", "root", "encoding", "jobs")


@pytest.fixture
def release():
    return RELEASE


def build_like(name, like, out, again=(), **more):
    build = BUILDS[name]
    options = {key: value for key, value in build.keywords.items() if key in (*OF_INPUT, *again)}
    return build.func(*build.args, out, like=like, **options, **more)


@pytest.mark.parametrize("name", NAMES)
def test_like_stands_for_the_options_of_a_build(name, in_place, tmp_path):
    today = BUILDS[name](tmp_path / "today", ignore=UNREAD.get(name))
    needs_tokenizer = name in ("chats", "preferences-chats", "text-wordpiece")
    if needs_tokenizer:
        with pytest.raises(ValueError, match="would get other ids"):
            build_like(name, STORES / name, tmp_path / "refused")
    again = ("tokenizer", "chat_template") if needs_tokenizer else ()
    like_old = build_like(name, STORES / name, tmp_path / "old", again, ignore=UNREAD.get(name))
    for made in like_old, build_like(name, today, tmp_path / "new"):
        assert have_same_samples(Store(today.path), Store(made.path), today._store.sources.root)


def test_like_gives_a_processor(in_place, tmp_path):
    train = BUILDS["vision-qwen2_vl"](tmp_path / "train")
    assert sb.Tokens.build("seen.jsonl", tmp_path / "test", like=train).fingerprint == train.fingerprint


def test_a_validation_set_has_the_ids_of_its_training_set(in_place, tmp_path, cli):
    train = sb.Pairs.build(["a b", "c c c"], ["x", "y y"], tmp_path / "train", source_prefix="to ")
    held_out = sb.Pairs.build(["a b"], ["x"], tmp_path / "pairs", like=train)
    assert [held_out[0][side].tolist() for side in held_out[0]] == [ids.tolist() for ids in train[0].values()]

    lines = sb.Lines.build("ocr/train.txt", tmp_path / "lines", height=8, normalize="NFD")
    (tmp_path / "one.txt").write_text(f"{lines[0]['path']}\t{lines.alphabet[-1]}\n", "utf-8")
    flags = ["--like", lines.path, "--root", "ocr", "--max-width", 512, "--json"]
    options = cli("build", "lines", tmp_path / "one.txt", "-o", tmp_path / "one", *flags).json["options"]
    assert (options["images_scale"]["height"], options["labels_normalize"]) == (8, "NFD")
    assert sb.Lines(tmp_path / "one")[0]["ids"].tolist() == [1, lines.vocab_size - 1, 2]


def test_what_like_cannot_give_is_refused(tmp_path):
    train = sb.Tokens.build([{"body": "a"}], tmp_path / "train", tokenizer="bytes", convert=lambda own: own["body"])
    with pytest.raises(ValueError, match="pass convert= again"):
        sb.Tokens.build([{"body": "b"}], tmp_path / "test", like=train)
    with pytest.raises(ValueError, match=r"needs a store of pairs, but .* holds tokens"):
        sb.Pairs.build(["a"], ["b"], tmp_path / "test", like=train)
    with pytest.raises(TypeError, match="like must be a store or its path, not 3"):
        sb.Pairs.build(["a"], ["b"], tmp_path / "test", like=3)


def test_a_store_of_merged_splits_is_only_opened_until_its_input_changes(moved):
    store, sources = STORES / "text-files", STORES / "text-files/sources.json"
    Path("splits").mkdir()
    for old, new in {"text.txt.gz": "a-train.txt.gz", "text.csv": "b-test.csv", "text.parquet": "c.parquet"}.items():
        shutil.move(old, f"splits/{new}")
        sources.write_text(sources.read_text("utf-8").replace(old, new), "utf-8")
    merged = sb.Tokens(store)
    build = partial(sb.Tokens.build, "splits", store, tokenizer="tokenizer.json", eos=True, overwrite=True)
    assert [build().fingerprint, build().fingerprint] == [merged.fingerprint] * 2

    Path("splits/c.parquet").unlink()
    assert {Path(data.describe(i)["file"]).name for data in [build()] for i in range(len(data))} == {"a-train.txt.gz"}
