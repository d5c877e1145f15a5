import pickle

import numpy as np
import pytest

import snugbatch as sb
from snugbatch.fields.readers import part_seed
from tests.pairs.corpus import batches, build, frames, plain, rows_by_index
from tests.pairs.twins import sparse_labels

TRAINING = {"dropout": (0.3, 0.2), "dropout_rate": 0.6, "variants": 3}
STRATEGY = sb.Padded((96, 160, 400))


@pytest.fixture
def two(tmp_path):
    """One pair with a video and one without."""
    vocab = {"source_vocab": list("abc"), "target_vocab": list("abc")}
    return build(tmp_path, ["7 a b", "-1 c"], ["c", "a b c"], features={7: frames(3, 1, 2)}, dialect="sltunet", **vocab)


def in_order(data, **options):
    """All pairs as one batch, which a planner would not make."""
    sizes, count = data.sizes().astype(np.int64), len(data)
    fields = {"copies": np.zeros(count, int), "filler": np.zeros(count, bool), "truncated": np.zeros(count, bool)}
    fields |= {"shape": tuple(sizes.max(axis=0)), "lengths": sizes, "sizes": sizes, "strategy": sb.Padded(99)}
    return data.collate(sb.BatchPlan(indices=np.arange(count), **{**fields, **options}))


def test_the_default_layout(two):
    batch = in_order(two)
    assert plain(batch) == {
        "source": [[3, 4, 2], [5, 2, 0]],
        "target": [[5, 2, 0, 0], [3, 4, 5, 2]],
        "source_lengths": [3, 2],
        "target_lengths": [2, 4],
        "features": [frames(3, 1, 2).tolist(), [[0, 0]] * 3],
        "feature_lengths": [3, 0],
        "has_features": [True, False],
        "indices": [0, 1],
        "loss_weights": [1, 1],
    }
    others = {"features": "float32", "has_features": "bool", "loss_weights": "float32"}
    assert all(values.dtype == others.get(key, "int64") and values.flags.writeable for key, values in batch.items())


def test_sltunets_layout(two):
    batch = in_order(sb.Pairs(two.path, layout="sltunet"), filler=np.array([False, True]))
    places, values = zip(*sparse_labels([[3, 4, 2], [5, 2]]), strict=True)
    assert plain(batch) == {
        "src": [[3, 4, 2], [5, 2, 0]],
        "tgt": [[5, 2, 0, 0], [3, 4, 5, 2]],
        "img": [frames(3, 1, 2).tolist(), [[0, 0]] * 3],
        "mask": [[1, 1, 1], [1, 0, 0]],
        "is_img": [1, 0],
        "spar": [list(places), list(values), [2, 3]],
        "index": [0, 1],
        "raw": [[0, [3, 4, 2], [5, 2], 7], [1, [5, 2], [3, 4, 5, 2], -1]],
        "loss_weights": [1, 0],
    }
    arrays = [batch["src"], batch["tgt"], batch["img"], batch["mask"], batch["is_img"], *batch["spar"]]
    assert [array.dtype.str[1:] for array in arrays] == ["i4", "i4", "f4", "f4", "f4", "i8", "i4", "i8"]


def test_sltunets_dummy_frames_keep_the_frame_budget(tmp_path):
    stored = build(tmp_path, ["0 a", *["-1 a"] * 40], ["b"] * 41, features=[frames(5)], dialect="sltunet")
    collated = batches(sb.Pairs(stored.path, layout="sltunet"), sb.Padded((99, 99, 6)))
    assert max(batch["mask"].size for batch in collated) <= 6
    assert sorted(index for batch in collated for index in batch["index"]) == list(range(41))


def test_a_tiny_ctc_model_takes_a_step(signs):
    import torch

    data = sb.Pairs(signs, layout="sltunet")
    batch = next(each for each in sb.Loader(data, STRATEGY, tensors="torch", workers=0) if each["is_img"].all())
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.LayerNorm(3), torch.nn.Linear(3, data.vocab_sizes[0]), torch.nn.LogSoftmax(-1))
    places, labels, shape = batch["spar"]

    def loss():
        lengths = batch["mask"].sum(1).long(), places[:, 0].bincount(minlength=int(shape[0]))
        return torch.nn.functional.ctc_loss(model(batch["img"]).transpose(0, 1), labels, *lengths)

    before = loss()
    before.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.01 * parameter.grad
    assert 0 < loss() < before < torch.inf


def test_a_transformers_batch_gives_the_loss_of_its_pairs_taken_alone(two, tmp_path):
    import torch
    from transformers import T5Config, T5ForConditionalGeneration

    with pytest.raises(ValueError, match="no place for features; leave it out, or build without them"):
        sb.Pairs(two.path, layout="transformers")
    texts = [[two.describe(index)[side] for index in range(2)] for side in ("source", "target")]
    vocabularies = {"source_vocab": two, "target_vocab": two}
    data = sb.Pairs(sb.Pairs.build(*texts, tmp_path / "texts", **vocabularies).path, layout="transformers")
    assert plain(in_order(data, filler=np.array([True, False]))) == {
        "input_ids": [[3, 4, 2], [5, 2, 0]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
        "labels": [[-100] * 4, [3, 4, 5, 2]],
    }
    sizes = {"vocab_size": 6, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)).eval()

    def loss(pairs):
        return model(**{key: torch.from_numpy(values) for key, values in in_order(pairs).items()}).loss.item()

    assert loss(data) == pytest.approx((2 * loss(data.select([0])) + 4 * loss(data.select([1]))) / 6, rel=1e-5)


def test_truncation_keeps_the_head_and_eos(two):
    collated = batches(two, sb.Padded(99, max_length=3, overlong="truncate"))
    assert rows_by_index(collated, "target") == {0: [5, 2], 1: [3, 4, 2]}
    assert rows_by_index(collated, "features")[0] == frames(3, 1, 2).tolist()


def test_fixed_shapes_are_padded_to_the_plan(signs):
    collated = batches(sb.Pairs(signs), sb.Padded(batch_size=16, multiple_of=8, tail="fill"))
    assert all(len(batch["source"]) == 16 for batch in collated)
    assert all(batch[key].shape[1] % 8 == 0 for batch in collated for key in ("source", "target", "features"))
    assert sum(batch["loss_weights"].sum() for batch in collated) == 120


def test_text_only_pairs_are_not_padded_to_a_video_and_both_sorts_are_spread(signs):
    collated = batches(sb.Pairs(signs), sb.Padded((32, 64, 200)))
    with_video = [batch["has_features"].all() for batch in collated]
    assert all(batch["features"].shape[1] == 0 for batch, video in zip(collated, with_video, strict=True) if not video)
    assert all(0 < np.mean(half) < 1 for half in np.array_split(with_video, 2))


@pytest.mark.parametrize("budget", [8, (8, 8), (8, 8, 1), {"source": 8, "target": 8, "frames": 1}])
def test_a_store_without_features_has_two_columns_and_takes_a_frame_budget_all_the_same(tmp_path, budget):
    data = build(tmp_path, ["a b c"] * 4, ["x"] * 4)
    assert data.sizes().tolist() == [[4, 2]] * 4
    first, _ = batches(data, sb.Padded(budget))
    assert set(first) == {"source", "target", "source_lengths", "target_lengths", "indices", "loss_weights"}


def test_pairs_need_padded(two):
    with pytest.raises(ValueError, match=r"pairs need Padded.* not Packed"):
        sb.Loader(two, sb.Packed(64))


def test_the_fingerprint_follows_the_content_and_not_the_options(signs, two):
    assert sb.open_store(signs, layout="sltunet", **TRAINING).fingerprint == sb.Pairs(signs).fingerprint
    assert len({two.fingerprint, sb.Pairs(signs).fingerprint, two.select([0]).fingerprint}) == 3


def test_subsets_get_the_draws_of_the_whole(signs):
    data = sb.Pairs(signs, **TRAINING)
    chosen = [100, 3, 3, 58]
    subset = pickle.loads(pickle.dumps(data.select(range(1, 120)).select(np.array(chosen) - 1)))
    assert np.array_equal(subset.sizes(epoch=2), data.sizes(epoch=2)[chosen])
    assert [subset.place(i)[1] for i in range(4)] == [row + 1 for row in chosen]
    for name in ("source", "target", "features"):
        whole = rows_by_index(batches(data, STRATEGY, epoch=2), name)
        assert rows_by_index(batches(subset, STRATEGY, epoch=2), name) == dict(enumerate(map(whole.get, chosen)))


@pytest.mark.parametrize("text_first", [False, True])
def test_videos_mix_with_a_store_of_text_alone(signs, tmp_path, text_first):
    videos = sb.Pairs(signs, **TRAINING)
    stored = build(tmp_path, ["morgen regen"] * 30, ["heute nebel"] * 30, source_vocab=videos, target_vocab=videos)
    parts = [videos, sb.Pairs(stored.path, dropout=0.5)][:: -1 if text_first else 1]
    collated = batches(sb.Mix(parts), STRATEGY)
    for name in ("source", "target", "features"):
        expected = []
        for number, part in enumerate(parts):
            alone = batches(part, STRATEGY, seed=part_seed(0, number))
            own = rows_by_index(alone, name) if name != "features" or part is videos else {}
            expected += [own.get(i, []) for i in range(len(part))]
        assert rows_by_index(collated, name) == dict(enumerate(expected))


def test_a_mix_refuses_other_ids_layouts_and_widths(signs, two, tmp_path):
    data = sb.Pairs(signs)
    narrow = build(
        tmp_path, ["im"], ["am"], features=[frames(9, width=1)], source_vocab=data, target_vocab=data, out="b"
    )
    for other, what in [
        (two, "tokenizer of source"),
        (sb.Pairs(signs, layout="sltunet"), "layout"),
        (narrow, "width of features"),
    ]:
        with pytest.raises(ValueError, match=f"must have the same {what}"):
            sb.Mix([data, other])


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_workers_of_a_torch_data_loader_give_the_same_batches(signs, start_method):
    from torch.utils.data import DataLoader

    loader = sb.Loader(sb.Pairs(signs, **TRAINING), STRATEGY, workers=0)
    expected = [plain(loader[step]) for step in range(len(loader))]
    workers = 4 if start_method == "fork" else 1
    theirs = DataLoader(loader, batch_size=None, num_workers=workers, multiprocessing_context=start_method)
    assert plain(list(theirs)) == expected


@pytest.mark.parametrize("options", [{"workers": 4}, {"workers": 2, "worker_type": "process", "start_method": "fork"}])
def test_workers_that_live_through_two_epochs_give_what_none_would(signs, options):
    alone, helped = (sb.Loader(sb.Pairs(signs, **TRAINING), STRATEGY, **each) for each in ({"workers": 0}, options))
    assert plain([*helped, *helped]) == plain([*alone, *alone])
