import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import snugbatch as sb
from snugbatch import fields
from snugbatch.building import results
from tests.records.inputs import picture

BUCKETS = sb.AspectBuckets(32, 4, multiple_of=8)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """24 photos of many ratios, of which half come 2.5 times an epoch and a quarter every other epoch."""
    folder = tmp_path_factory.mktemp("photos")
    for name, numbers, repeats in [
        ("often", range(12), 2.5),
        ("seldom", range(12, 18), 0.5),
        ("once", range(18, 24), 1),
    ]:
        (folder / name).mkdir()
        (folder / name / "multiply.txt").write_text(str(repeats))
        for n in numbers:
            picture(20 + 2 * n, 60 - n, seed=n).save(folder / name / f"{n}.png")
            (folder / name / f"{n}.txt").write_text(f"photo {n}")
    return sb.Images.build(folder, tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    records = [{"ids": list(range(n, 2 * n))} for n in range(1, 31)]
    return sb.Records.build(records, tmp_path_factory.mktemp("texts"), fields={"ids": fields.Text()})


class Encoder:
    """Takes every fourth pixel, and notes the samples that it is given."""

    def __init__(self, fails_after=None):
        self.seen, self.fails_after = [], fails_after

    def __call__(self, batch):
        if self.fails_after is not None and len(self.seen) >= self.fails_after:
            raise MemoryError
        self.seen += batch["indices"][batch["loss_weights"] > 0].tolist()
        return {"latents": batch["pixel_values"][:, :, ::4, ::4], "caption": batch["captions"]}


def compute(data, out, function=None, strategy=BUCKETS, *, version="1", overwrite=False, **options):
    loader = sb.Loader(data, strategy, **options)
    return sb.Records.compute(loader, out, function or Encoder(), version=version, overwrite=overwrite)


def files(cache):
    return {path.name for path in cache.path.iterdir()}


@pytest.mark.parametrize("options", [{}, {"shuffle": False, "workers": 0}, {"accumulation": 3, "seed": 5}])
def test_each_sample_is_computed_once_and_stored_in_order_with_its_repeats(photos, tmp_path, options):
    cache = compute(
        photos, tmp_path, encoder := Encoder(), sb.AspectBuckets(32, 4, multiple_of=8, tail="fill"), **options
    )
    assert sorted(encoder.seen) == list(range(24)) and cache.repeats().tolist() == photos.repeats().tolist()
    assert cache.select([3, 20]).repeats().tolist() == photos.repeats()[[3, 20]].tolist()
    for batch in sb.Loader(photos, BUCKETS, shuffle=False):
        for index, pixels, caption in zip(batch["indices"], batch["pixel_values"], batch["captions"], strict=True):
            assert np.array_equal(cache[index]["latents"], pixels[:, ::4, ::4]) and cache[index]["caption"] == caption
    assert not any(name.startswith(".") for name in files(cache))


def test_caches_keep_their_shapes_in_any_batch_size_subset_and_mix(photos, tmp_path):
    flipped = sb.Images(photos.path, flip=1)
    parts = [compute(photos, tmp_path / "plain"), compute(flipped, tmp_path / "flipped")]
    parts.append(
        compute(photos, tmp_path / "large", strategy=sb.AspectBuckets(64, 2, multiple_of=8)).select([1, 9, 20])
    )
    assert not np.array_equal(parts[0][0]["latents"], parts[1][0]["latents"])
    for batch_size in (1, 3, 100):
        mix, seen = sb.Mix(parts), set()
        for batch in sb.Loader(mix, sb.Padded(batch_size=batch_size), shuffle=False):
            for index, latents in zip(batch["indices"], batch["latents"], strict=True):
                assert np.array_equal(latents, mix[index]["latents"])
                seen.add(index)
        assert len(seen) == 51
    assert mix.repeats()[:48] == pytest.approx(photos.repeats().tolist() * 2)


def test_arrays_with_lengths_are_trimmed_and_tensors_of_any_type_are_taken(texts, tmp_path):
    import torch

    def embed(batch):
        ids = batch["ids"].float().requires_grad_()
        states = torch.stack([ids, -ids], dim=-1).bfloat16()
        listed = [row[:1].int() for row in ids]
        return {
            "states": states,
            "states_lengths": batch["ids_lengths"],
            "first": listed,
            "count": batch["ids_lengths"],
        }

    cache = compute(texts, tmp_path, embed, sb.Padded(64), tensors="torch")
    assert cache.sizes().tolist() == [[n, 1] for n in range(1, 31)] and cache.repeats() is None
    assert cache[1]["states"].tolist() == [[2, -2], [3, -3]] and cache[1]["count"] == 2
    batch = sb.Loader(cache.select([0, 1]), sb.Padded(batch_size=2))[0]
    assert batch["states"].shape == (2, 2, 2) and sorted(batch["states_lengths"]) == [1, 2]
    assert (batch["states"].dtype, batch["first"].dtype) == (np.float32, np.int32)


def test_a_second_call_computes_nothing_whatever_its_batch_size_or_seed(photos, tmp_path):
    first, never = compute(photos, tmp_path), Encoder(fails_after=0)
    again = compute(sb.Images(photos.path, flip=0), tmp_path, never, sb.AspectBuckets(32, 16, multiple_of=8), seed=3)
    assert again.built.unchanged and not first.built.unchanged and again.fingerprint == first.fingerprint
    with pytest.warns(sb.DataWarning, match="is kept, since its data and version are the same"):
        compute(photos, tmp_path, never, overwrite=True)


@pytest.mark.parametrize("change", ["version", "data", "data_options", "resolution", "seed_and_epoch", "repeats"])
def test_what_would_make_a_cache_stale_is_named_before_any_work(photos, tmp_path, change):
    def call(function, changed, overwrite=False):
        data = sb.Images(photos.path, flip=0.25 if changed == "data_options" else 0.5)
        data = data.select(range(1, 24)) if changed == "data" else data
        data = sb.Mix([data], total=100 if changed == "repeats" else None)
        strategy = sb.AspectBuckets(40 if changed == "resolution" else 32, 4, multiple_of=8)
        version, seed = "2" if changed == "version" else "1", int(changed == "seed_and_epoch")
        return compute(data, tmp_path, function, strategy, version=version, seed=seed, overwrite=overwrite)

    old = call(Encoder(), None)
    with pytest.raises(sb.DataError, match=f"{change} changed from"):
        call(Encoder(fails_after=0), change)
    with pytest.raises(MemoryError):
        call(Encoder(fails_after=8), change, overwrite=True)
    assert sb.Records(tmp_path).fingerprint == old.fingerprint
    new = call(Encoder(), change, overwrite=True)
    assert not new.built.unchanged
    assert (new.fingerprint == old.fingerprint) == (change == "version")  # It covers the results alone.


def test_a_failed_run_goes_on_under_another_batch_size_and_never_under_another_version(photos, tmp_path):
    large, small = sb.AspectBuckets(32, 8, multiple_of=4), sb.AspectBuckets(32, 1, multiple_of=4)
    whole = compute(photos, tmp_path / "whole", strategy=large)
    with pytest.raises(MemoryError):
        compute(photos, tmp_path / "a", first := Encoder(fails_after=8), large)
    with pytest.raises(MemoryError):
        compute(photos, tmp_path / "a", Encoder(fails_after=8), large, version="other")
    assert sb.plan(photos, small).sample_shapes.tolist() != [[4 * n for n in s["latents"].shape[:0:-1]] for s in whole]
    cache = compute(photos, tmp_path / "a", second := Encoder(), small)
    assert sorted(first.seen + second.seen) == list(range(24)) and files(cache) == files(whole)


def test_a_killed_run_keeps_what_it_had_saved(photos, tmp_path):
    script = """if True:
        import os, sys, snugbatch as sb
        from snugbatch.building import results
        from tests.records.test_compute import Encoder, compute
        results._UNSAVED_SECONDS, encoder = 0, Encoder()
        def dying(batch):
            if len(encoder.seen) >= 8:
                print(encoder.seen, flush=True)
                os.kill(os.getpid(), 9)
            return encoder(batch)
        compute(sb.Images(sys.argv[1]), sys.argv[2], dying)
    """
    command = [sys.executable, "-c", script, photos.path, tmp_path / "a"]
    ran = subprocess.run(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2], check=False)
    assert ran.returncode == -signal.SIGKILL
    cache = compute(photos, tmp_path / "a", encoder := Encoder())
    assert sorted(json.loads(ran.stdout) + encoder.seen) == list(range(24))
    assert files(cache) == files(compute(photos, tmp_path / "whole"))


def test_damage_to_saved_results_or_to_the_store_is_mended(photos, tmp_path):
    def damage(path):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    with pytest.raises(MemoryError):
        compute(photos, tmp_path, Encoder(fails_after=16))
    damage(*tmp_path.glob(".*/*.arrow"))
    with pytest.raises(sb.DataError, match="was damaged, and is removed; run again"):
        compute(photos, tmp_path)
    expected = [sample["latents"].tolist() for sample in compute(photos, tmp_path / "whole")]
    assert [sample["latents"].tolist() for sample in compute(photos, tmp_path)] == expected
    damage(*tmp_path.glob("*.arrow"))
    assert [sample["latents"].tolist() for sample in compute(photos, tmp_path, overwrite=True)] == expected


def test_ranks_share_the_work_and_get_the_store_that_one_would_make(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_SHARD_BYTES", 4000)
    data, encoders, started = (
        sb.Images(photos.path, flip=0.5, crop="random"),
        [Encoder() for _ in range(3)],
        threading.Barrier(3),
    )

    def run(rank):
        def encode(batch):
            encoders[rank].seen or started.wait(60)
            return encoders[rank](batch)

        return compute(data, tmp_path / "shared", encode, rank=rank, world_size=3)

    with ThreadPoolExecutor(3) as pool:
        caches = list(pool.map(run, range(3)))
    alone = compute(data, tmp_path / "alone")
    assert [sorted(encoder.seen) for encoder in encoders] == [list(range(rank, 24, 3)) for rank in range(3)]
    assert {cache.fingerprint for cache in caches} == {alone.fingerprint} and alone.summary()["shards"] > 2
    assert files(caches[0]) == files(alone) and sum(not cache.built.unchanged for cache in caches) == 1


def test_a_rank_does_the_share_of_one_that_is_gone(photos, tmp_path):
    with pytest.raises(MemoryError):
        compute(photos, tmp_path, first := Encoder(fails_after=4), rank=0, world_size=2)
    assert len(compute(photos, tmp_path, second := Encoder(), rank=2, world_size=3)) == 24
    assert sorted(first.seen + second.seen) == list(range(24))


def test_a_result_that_is_not_finite_names_its_photo(photos, tmp_path):
    def overflowing(batch):
        return {"latents": np.where(batch["indices"][:, None] == 7, np.nan, np.ones((1, 3)))}

    with pytest.raises(
        sb.DataError, match=r"latents of sample 7 cannot be stored: the value at \[0\] is nan"
    ) as caught:
        compute(photos, tmp_path, overflowing)
    assert [problem.file for problem in caught.value.problems] == [photos.place(7)[0]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch["ids"], "must return a dict"),
        (lambda batch: {"x": batch["ids"][1:]}, "'x' must have one value for each of the batch's"),
        (lambda batch: {"x": batch["ids"].mean()}, "but is no list"),
        (lambda batch: batch, "may not return 'indices'"),
        (lambda batch: {"x": batch["ids"][:, None], "x_lengths": batch["ids_lengths"]}, "from 0 to 1, the first axis"),
        (lambda batch: {f"x{len(batch['ids'])}": batch["ids"]}, "must give the same for every batch"),
        (lambda batch: {"x": [None] * len(batch["ids"])}, "x of sample .* None is not a number"),
    ],
)
def test_a_function_that_gives_no_value_for_each_sample_is_refused(texts, tmp_path, function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compute(texts, tmp_path, function, sb.Padded(64))


def test_a_plan_that_skips_or_splits_and_a_folder_of_others_are_refused(texts, tmp_path):
    with pytest.raises(sb.DataError, match="this plan skips 10 samples"):
        compute(texts, tmp_path, None, sb.Padded(20, overlong="skip"))
    tokens = sb.Tokens.build([{"text": "a long text"}], tmp_path / "tokens", tokenizer="bytes")
    with pytest.raises(sb.DataError, match="this plan splits 1 sample"):
        compute(tokens, tmp_path, None, sb.Packed(4, overlong="split"))
    with pytest.raises(sb.DataError, match="holds an earlier store"):
        compute(texts, texts.path, None, sb.Padded(64))
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(sb.DataError, match="is not a store's"):
        compute(texts, tmp_path, None, sb.Padded(64), overwrite=True)
    with pytest.raises(TypeError, match="compute needs a Loader"):
        sb.Records.compute(texts, tmp_path, Encoder(), version="1")


def test_cached_labels_carry_no_loss_on_padding_or_fillers(texts, tmp_path):
    def copy(batch):
        return {"labels": batch["ids"], "labels_lengths": batch["ids_lengths"]}

    cache = compute(texts.select([0, 1, 2]), tmp_path, copy, sb.Padded(batch_size=2))
    [batch] = sb.Loader(cache, sb.Padded(batch_size=4, tail="fill"))
    rows = sorted(batch["labels"].tolist())
    assert rows == [[-100] * 3, [1, -100, -100], [2, 3, -100], [3, 4, 5]]


def test_padding_that_would_be_stored_is_one_warning(texts, tmp_path):
    def results(batch):
        trimmed = [row[:length] for row, length in zip(batch["ids"], batch["ids_lengths"], strict=True)]
        return {"padded": batch["ids"], "pooled": batch["ids"].sum(axis=1, keepdims=True), "trimmed": trimmed}

    with pytest.warns(sb.DataWarning, match="the shape of padded follows the batch .* padded_lengths") as caught:
        compute(texts, tmp_path, results, sb.Padded(batch_size=4))
    assert len(caught) == 1
