"""Against what SLTUNET itself makes of small inputs, and on real text."""

import json

import numpy as np
import pytest

import snugbatch as sb
from tests.pairs.corpus import batches, rows_by_index
from tests.pairs.twins import sltunet_batches

pytestmark = pytest.mark.filterwarnings("ignore:.*(CTC|unknown)")


@pytest.fixture
def legacy(outside_data):
    return outside_data / "legacy/sltunet"


@pytest.fixture
def expected(legacy):
    return json.loads((legacy / "expected.json").read_bytes())


@pytest.fixture
def build(legacy, tmp_path):
    def make(name="train", vocab="vocab.txt", out="store", **options):
        for side in ("source", "target"):
            options |= {f"{side}_vocab": legacy / vocab, f"{side}_tokenizer": legacy / "codes.bpe"}
        files = legacy / f"{name}.src", legacy / f"{name}.tgt", tmp_path / out
        return sb.Pairs.build(*files, features=legacy / "features.h5", dialect="sltunet", **options)

    return make


def test_ids_and_feature_indices(build, expected):
    data = build()
    found = [
        {"feature": pair["feature_key"], "src": list(pair["source"]), "tgt": list(pair["target"])} for pair in data
    ]
    assert found == expected["samples"]
    assert data.vocab_sizes == (expected["vocab_size"],) * 2
    assert len(build(vocab="vocab_dropout.txt", out="extended").source_vocab) == expected["vocab_dropout_size"]


def test_the_evaluation_batch(build, legacy):
    theirs = dict(np.load(legacy / "batch.npz"))
    data = sb.Pairs(build().path, layout="sltunet")
    sizes = data.sizes()[theirs["index"]].astype(np.int64)
    lengths, none = np.minimum(sizes, (64, 64, 12)), np.zeros(len(sizes), bool)
    entries = {
        "indices": theirs["index"],
        "copies": none.astype(int),
        "filler": none,
        "lengths": lengths,
        "sizes": sizes,
    }
    cut, shape = (lengths < sizes).any(axis=1), tuple(lengths.max(axis=0))
    batch = data.collate(sb.BatchPlan(**entries, truncated=cut, shape=shape, strategy=sb.Padded(999)))
    assert batch["index"] == theirs.pop("index").tolist()
    batch |= zip(("spar_indices", "spar_values", "spar_shape"), batch["spar"], strict=True)
    for key, values in theirs.items():
        np.testing.assert_array_equal(batch[key], values, strict=True)


def test_training_reads_variants_and_plain_keys_where_there_are_none(build, legacy):
    import h5py

    data, seen = sb.Pairs(build().path, variants=3), set()
    with h5py.File(legacy / "features.h5") as file:
        names = {values[()].tobytes(): name for name, values in file.items()}
    for epoch in range(30):
        drawn = rows_by_index(batches(data, sb.Padded(99), epoch=epoch), "features")
        seen |= {names[np.float32(values).tobytes()] for values in drawn.values() if values}
    assert seen == {"8", "9", *(f"{key}_{variant}" for key in range(8) for variant in range(3))}


@pytest.mark.parametrize("vocab", ["vocab.txt", "vocab_dropout.txt"])
def test_dropout_adds_no_unknown_token_and_next_to_none_restores_the_file(build, vocab):
    stored = build(vocab=vocab)
    for side in ("source", "target"):
        full, none = (
            rows_by_index(batches(sb.Pairs(stored.path, dropout=p), sb.Padded(999)), side) for p in (1, 1e-12)
        )
        assert none == {i: pair[side].tolist() for i, pair in enumerate(stored)}
        assert full != none
        assert all(1 not in ids and stored.decode(ids) == stored.decode(none[i]) for i, ids in full.items())


def test_edge_cases(build, legacy):
    samples = json.loads((legacy / "expected_edge.json").read_bytes())["samples"]
    data = build("edge")
    collated = batches(data, sb.Padded(99, max_length=8, overlong="truncate"))
    for side, key in [("source", "src"), ("target", "tgt")]:
        assert rows_by_index(collated, side) == {i: sample[key] for i, sample in enumerate(samples)}
    assert [data.place(i)[1] for i in range(len(data))] == [sample["line"] for sample in samples]
    stripped = build("edge", out="stripped", strip_number=True)[0]
    assert [list(stripped["source"]), list(stripped["target"])] == [
        samples[0]["src_original"],
        samples[0]["tgt_original"],
    ]


def test_a_stray_blank_is_an_error(build):
    with pytest.raises(
        sb.DataError, match=r"(?s)mispaired\.src:2: the target is.*has 4 lines, but mispaired\.src has 3"
    ):
        build("mispaired")


def test_the_benchmarks_baseline_is_sltunets_rule(expected):
    lengths = [(len(sample["src"]), len(sample["tgt"])) for sample in expected["samples"]]
    for budget, theirs in expected["token_batches"].items():
        assert sltunet_batches(range(len(lengths)), lengths, int(budget)) == theirs


def test_phoenix_from_raw_files_to_an_epoch_with_dropout(outside_data, tmp_path, cli):
    files = [outside_data / f"parallel/phoenix2014t/train.{side}" for side in ("gloss", "de")]
    tokenizer = tmp_path / "tokenizer.json"
    assert cli("bpe", "train", *files, "--vocab-size", 2000, "--special", "<eos>", "-o", tokenizer).status == 0
    options = ["--source-tokenizer", tokenizer, "--target-tokenizer", tokenizer]
    assert cli("build", "pairs", *files, "-o", tmp_path / "store", *options).status == 0
    data = sb.Pairs(tmp_path / "store", dropout=(0.2, 0.2), dropout_rate=0.6)
    collated = list(sb.Loader(data, sb.Padded(1024)))
    assert max(batch[side].size for batch in collated for side in ("source", "target")) <= 1024
    targets = rows_by_index(collated, "target")
    assert [data.decode(targets[i]) for i in range(len(data))] == files[1].read_text("utf-8").splitlines()
