"""`convert`, `rename` and `ignore`."""

import copy
from collections import Counter

import numpy as np
import pytest
import soundfile
from PIL import Image

import snugbatch as sb
from snugbatch.core.functions import digest_function
from snugbatch.inputs.edits import Edits
from tests.tokens.twins import write_jsonl


def texts(data):
    return [data.describe(index)["text"] for index in range(len(data))]


@pytest.mark.parametrize(
    ("record", "rename", "ignore", "edited"),
    [
        ({"a": 1, "B": 2}, {"a": "b", "b": "a"}, [], {"b": 1, "a": 2}),
        ({"in": {"turns": [1], "x": 2}}, {"in.turns": "prompt"}, ["in.x"], {"in": {}, "prompt": [1]}),
        ({"m": [{"who": 1}, {}]}, {"m.who": "m.role"}, [], {"m": [{"role": 1}, {}]}),
        ({"m": '[{"who": 1}]'}, {"m.who": "role"}, [], {"m": [{"role": 1}]}),
        ({"d": [{"who": 1, "x": 2}]}, {"d": "m", "d.who": "d.role"}, ["m.x"], {"m": [{"role": 1}]}),
        ({"d": [{"who": 1}]}, {"d": "m", "m.who": "m.role"}, [], {"m": [{"role": 1}]}),
        ([{"role": 1, "x": 2}], {}, ["messages.x"], {"messages": [{"role": 1}]}),
        ({"gt.txt": "a", "text": ""}, {"gt.txt": "text"}, [], {"text": "a"}),
        ({"a": 1}, {"a": "options.b"}, [], {"options": {"b": 1}}),
    ],
)
def test_a_path_goes_into_objects_and_through_lists(record, rename, ignore, edited):
    before = copy.deepcopy(record)
    assert Edits(None, rename, tuple(ignore)).of_record(record, Counter()) == [edited]
    assert record == before


def test_whole_columns_are_renamed_without_reading_records(tmp_path, monkeypatch):
    file = write_jsonl(tmp_path / "in.jsonl", [{"body": f"a{number}", "text": "old"} for number in range(3)])
    monkeypatch.setattr(Edits, "of_record", None)
    data = sb.Tokens.build(file, tmp_path / "s", tokenizer="bytes", rename={"body": "text", "text": "x"}, ignore=["x"])
    assert (texts(data), data.summary()["unused_fields"]) == (["a0", "a1", "a2"], {"x": 3})


def test_a_rename_that_would_lose_a_value_is_refused_and_one_of_nothing_is_named(tmp_path):
    with pytest.raises(sb.DataError, match="'body' cannot be renamed to 'text', which is taken"):
        sb.Tokens.build([{"body": "a", "text": "b"}], tmp_path, tokenizer="bytes", rename={"body": "text"})
    with pytest.warns(sb.DataWarning, match="no record has 'bdy' to rename"):
        sb.Tokens.build([{"text": "b"}], tmp_path, tokenizer="bytes", rename={"bdy": "text"})


def test_convert_comes_first_and_may_drop_split_or_fail(tmp_path):
    def convert(record):
        return [{"word": word} for word in record["line"].split()] or None

    file = write_jsonl(tmp_path / "in.jsonl", [{"line": "a b"}, {"line": ""}, {"line": 5}, {"line": "c"}])
    options = {"tokenizer": "bytes", "rename": {"word": "text"}, "skip_bad": True}
    with pytest.warns(sb.DataWarning, match="in.jsonl:3: convert raised AttributeError"):
        data = sb.Tokens.build(file, tmp_path / "s", convert=convert, **options)
        assert sb.Tokens.build(file, tmp_path / "s", convert=convert, **options).built.unchanged
    assert (texts(data), data.summary()["passed_over"]) == (["a", "b", "c"], {"a record that convert dropped": 1})
    with pytest.raises(sb.DataError, match="convert changed"):
        sb.Tokens.build(file, tmp_path / "s", convert=lambda record: {"word": "x"}, **options)


def test_a_function_changes_with_its_code_and_with_what_it_uses():
    def made(source):
        exec(source, names := {})
        return digest_function(names["f"])

    source = "KEYS = {'a': 1}\ndef g(r): return [KEYS[k] for k in r]\ndef f(r): return g(r) or 2"
    assert made(source) == made(f"# A comment.\n{source}")
    assert (
        len({made(source.replace(*change)) for change in [("1", "3"), ("2", "3"), ("in r", "in r.x"), ("", "")]}) == 4
    )


def test_the_command_takes_all_three(cli, tmp_path):
    (tmp_path / "mine.py").write_text("def shout(record):\n    return {**record, 'body': record['body'].upper()}\n")
    file = write_jsonl(tmp_path / "in.jsonl", [{"body": "a", "weight": 2, "system": "b"}])
    edits = ["--convert", f"{tmp_path}/mine.py:shout", "--rename", "body=text", "--ignore", "weight,system"]
    assert cli("build", "tokens", file, "-o", tmp_path / "s", "--tokenizer", "bytes", *edits).status == 0
    assert texts(sb.Tokens(tmp_path / "s")) == ["A"]


def test_a_table_of_pairs_and_a_folder_of_photos_are_renamed(tmp_path):
    (table := tmp_path / "in.csv").write_text("frage,antwort,wer\na,b,c\n")
    pairs = sb.Pairs.build(table, None, tmp_path / "pairs", rename={"frage": "target", "antwort": "source"})
    assert pairs.summary()["read_fields"] == {"source": 1, "target": 1} and len(pairs) == 1

    (folder := tmp_path / "photos").mkdir()
    Image.new("RGB", (64, 64)).save(folder / "fox.png")
    write_jsonl(folder / "metadata.jsonl", [{"bild": "fox.png", "titel": "a red fox"}])
    photos = sb.Images.build(folder, tmp_path / "images", rename={"bild": "file_name", "titel": "text"})
    assert "a red fox" in photos.describe(0).values() and not photos.problems


@pytest.mark.parametrize(("kind", "key"), [(sb.Images, "caption"), (sb.Lines, "label")])
@pytest.mark.parametrize("written_as", ["text", "caption"])
def test_convert_gets_a_folders_pictures_under_plain_keys(kind, key, written_as, tmp_path):
    (folder := tmp_path / "in").mkdir()
    Image.new("RGB", (64, 64)).save(folder / "a.png")
    (folder / "a.txt").write_text("fox")

    def convert(record):
        assert record == {"image": "a.png", "text": "fox"}
        return {"image": record["image"], written_as: f"red {record['text']}"}

    data = kind.build(folder, tmp_path / "s", convert=convert)
    assert (data[0]["path"], data[0][key]) == ("a.png", "red fox")


@pytest.mark.parametrize(
    ("beside", "inside", "key"),
    [
        ({"begin_ms": 250}, {}, "begin_ms"),
        ({"noise": "b.wav"}, {}, "noise"),
        ({}, {"gain": 2}, "audio.gain"),
        (
            dict.fromkeys(["client_id", "sentence", "up_votes", "age", "gender", "locale"], "1") | {"segment": ""},
            {},
            "",
        ),
        ({"file": "a.wav", "path": "a.wav", "speaker_id": 1, "chapter_id": 2, "id": "a"}, {}, ""),
    ],
)
def test_what_lies_unread_beside_sound_is_judged(beside, inside, key, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.full(1600, 0.5), 16000)
    file = write_jsonl(tmp_path / "in.jsonl", [{"audio": {"path": "a.wav", **inside}, **beside}])
    options = {"fields": {"audio": sb.fields.Audio()}, "convert": lambda record: [record, record]}
    if key:
        with pytest.raises(sb.DataError, match=rf"ignore=\['{key}'\]"):
            sb.Records.build(file, tmp_path / "s", **options)
    data = sb.Records.build(file, tmp_path / "s", ignore=key and [key], **options)
    assert [len(sample["audio"]) for sample in data] == [1600, 1600]
