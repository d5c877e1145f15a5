import json

import h5py
import numpy as np
import pytest

import snugbatch as sb
from tests.pairs.corpus import batches, build, frames, sentences, texts_of, write


def store_bytes(data):
    return {path.name: path.read_bytes() for path in data.path.iterdir() if path.name != "sources.json"}


def videos(folder, count, mark=0):
    with h5py.File(folder / "features.h5", "w") as file:
        file.update({str(i): frames(20, mark + i) for i in range(count)})
    return folder / "features.h5"


def test_the_bytes_do_not_depend_on_the_folder(tmp_path, small_parts):
    stores = []
    for name in ("here", "there"):
        (folder := tmp_path / name).mkdir()
        stores.append(build(folder, sentences(30), sentences(30, 1), features=videos(folder, 30)))
    assert stores[0].summary()["shards"] > 10
    assert store_bytes(stores[0]) == store_bytes(stores[1])


def test_a_rerun_does_nothing_and_a_change_is_named(tmp_path):
    sides, features = (["0 a", "1 b"], ["x", "y"]), videos(tmp_path, 3)
    options = {"features": features, "dialect": "sltunet", "source_vocab": write(tmp_path / "vocab", ["a", "b"])}
    build(tmp_path, *sides, **options)
    assert build(tmp_path, *sides, **options).built.unchanged

    write(tmp_path / "train.src", ["0 a", "2 b"])
    with pytest.raises(sb.DataError, match=r"train\.src: this input changed") as caught:
        sb.Pairs.build(tmp_path / "train.src", tmp_path / "train.tgt", tmp_path / "store", **options)
    assert "train.tgt" not in str(caught.value)
    assert build(tmp_path, *sides, **options).built.unchanged
    videos(tmp_path, 3, mark=5)
    with pytest.raises(sb.DataError, match=r"features\.h5: this input changed") as caught:
        sb.Pairs.build(tmp_path / "train.src", tmp_path / "train.tgt", tmp_path / "store", **options)
    assert len(caught.value.problems) == 1
    write(tmp_path / "vocab", ["b", "a"])
    with pytest.raises(sb.DataError, match="of source changed"):
        build(tmp_path, *sides, **options)
    first = build(tmp_path, *sides, **options, overwrite=True)[0]
    assert (first["source"].tolist(), first["features"][0, 0]) == ([4, 2], 5)


def test_changed_features_in_memory_are_noticed(tmp_path):
    build(tmp_path, ["a"], ["x"], features=[frames(4)])
    assert build(tmp_path, ["a"], ["x"], features=[frames(4)]).built.unchanged
    with pytest.raises(sb.DataError, match="holds an earlier store"):
        build(tmp_path, ["a"], ["x"], features=[frames(4, 1)])


def test_lines_added_at_the_end_keep_the_earlier_shards(tmp_path, small_parts):
    lines, features = sentences(80), [frames(20, i) for i in range(80)]
    first = build(tmp_path, lines[:70], lines[:70], features=features, out="vocab")
    options = {"features": features, "source_vocab": first, "target_vocab": first}
    before = build(tmp_path, lines[:70], lines[:70], **options)
    grown = build(tmp_path, lines, lines, **options, overwrite=True)
    assert grown.built.kept_shards >= before.summary()["shards"] - 3
    assert store_bytes(grown) == store_bytes(build(tmp_path, lines, lines, **options, out="clean"))


def test_an_interrupted_build_is_no_store_and_its_shards_are_kept(tmp_path, small_parts):
    class Failing(dict):
        fetches = 0

        def __getitem__(self, key):
            self.fetches += 1
            if self.fetches > 140:  # Each is fetched once for its shape, and once for its values.
                raise KeyboardInterrupt
            return super().__getitem__(key)

    lines, features = sentences(100), {i: frames(20, i) for i in range(100)}
    vocab = dict.fromkeys(["source_vocab", "target_vocab"], build(tmp_path, lines, lines, out="vocab"))
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, lines, lines, features=Failing(features), **vocab)
    with pytest.raises(sb.DataError, match="did not finish"):
        sb.Pairs(tmp_path / "store")
    data = build(tmp_path, lines, lines, features=features, **vocab)
    assert data.built.kept_shards >= 7
    assert store_bytes(data) == store_bytes(build(tmp_path, lines, lines, features=features, **vocab, out="clean"))


def test_an_export_builds_the_same_pairs_again(signs, tmp_path):
    data = sb.Pairs(signs).select([4, 3])
    data.export(tmp_path / "out.jsonl")
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text("utf-8").splitlines()]
    assert [(record["source"], record["target"]) for record in records] == texts_of(data)
    assert [(record["feature_key"], record["frames"]) for record in records] == [(4, 34), (-1, 0)]
    assert records[0]["source_ids"] == data[0]["source"].tolist()
    again = sb.Pairs.build(tmp_path / "out.jsonl", None, tmp_path / "again", features={4: data[0]["features"]})
    assert texts_of(again) == texts_of(data)
    assert np.array_equal(again.sizes()[:, 2], data.sizes()[:, 2])


def test_from_raw_files_to_an_epoch_with_dropout_on_the_command_line(tmp_path, cli):
    source, target = write(tmp_path / "a.gloss", sentences(40, longest=4)), write(tmp_path / "a.de", sentences(40, 1))
    tokenizer, store = tmp_path / "tokenizer.json", tmp_path / "store"
    assert cli("bpe", "train", source, target, "--vocab-size", 320, "--special", "<eos>", "-o", tokenizer).status == 0
    options = ["--source-tokenizer", tokenizer, "--target-tokenizer", tokenizer, "--feature-dtype", "float16"]
    built = cli("build", "pairs", source, target, "-o", store, "--features", videos(tmp_path, 40), *options, "--json")
    assert (built.json["samples"], built.json["frames"], built.json["feature_dtype"]) == (40, 800, "float16")

    assert len(cli("plan", store, "--budget", 200, "--json").json["padding"]) == 3
    assert all(column in cli("plan", store, "--budget", 200).out for column in ("source", "target", "frames"))
    assert sentences(40, 1)[7] in cli("show", store, "--sample", 7).out
    assert cli("check", store).status == 0
    assert cli("export", store, "--format", "jsonl", "-o", tmp_path / "out.jsonl").status == 0
    assert len((tmp_path / "out.jsonl").read_bytes().splitlines()) == 40

    data = sb.Pairs(store, dropout=(0.2, 0.2))
    decoded = [text for batch in batches(data, sb.Padded(200)) for text in data.decode(batch["target"])]
    assert sorted(decoded) == sorted(sentences(40, 1))


def test_the_command_line_tells_bad_data_from_bad_usage(tmp_path, cli):
    table, store = write(tmp_path / "a.csv", ["x,y,z", "a,b,", "c,d,e"]), tmp_path / "store"
    bad_data = cli("build", "pairs", table, "-o", store, "--fields", "x,z")
    assert bad_data.status == 1
    assert f"{table}:2: the target is blank" in bad_data.err
    assert cli("build", "pairs", table, "-o", store, "--dialect", "moses").status == 2
    skipped = cli("build", "pairs", table, "-o", store, "--fields", "x,z", "--skip-bad")
    assert "1 sample" in skipped.out
    assert "1 bad record skipped" in skipped.out
