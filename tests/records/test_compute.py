import json
import runpy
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
from snugbatch.datasets.computing import Computation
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

    def __init__(self, fails_after=None, before=lambda seen: None):
        self.seen, self.fails_after, self.before = [], fails_after, before

    def __call__(self, batch):
        self.before(self.seen)
        if self.fails_after is not None and len(self.seen) >= self.fails_after:
            raise MemoryError
        self.seen += batch["indices"][batch["loss_weights"] > 0].tolist()
        return {"latents": batch["pixel_values"][:, :, ::4, ::4], "caption": batch["captions"]}


def compute(data, out, function=None, strategy=BUCKETS, *, version="1", axes=None, overwrite=False, **options):
    loader = sb.Loader(data, strategy, **options)
    return sb.Records.compute(loader, out, function or Encoder(), version=version, axes=axes, overwrite=overwrite)


def contents(cache):
    return [{name: np.asarray(value).tolist() for name, value in sample.items()} for sample in cache]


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


@pytest.mark.parametrize("change", ["version", "data_options", "resolution", "seed_and_epoch"])
def test_what_would_make_a_cache_stale_is_named_before_any_work(photos, tmp_path, change):
    def call(function, changed, overwrite=False):
        data = sb.Images(photos.path, flip=0.25 if changed == "data_options" else 0.5)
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


@pytest.mark.parametrize("stage", ["computing", "publishing"])
def test_a_killed_update_leaves_the_old_cache_whole_and_its_rerun_keeps_what_was_done(photos, tmp_path, stage):
    script = """if True:
        import os, sys, snugbatch as sb
        from snugbatch.building import folder, results
        from tests.records.test_compute import BUCKETS, Encoder, compute
        def die(*_):
            print(encoder.seen, flush=True)
            os.kill(os.getpid(), 9)
        results._UNSAVED_SECONDS, folder.publish = 0, die
        encoder = Encoder(before=lambda seen: sys.argv[3] == "computing" and len(seen) >= 8 and die())
        compute(sb.Images(sys.argv[1]), sys.argv[2], encoder, sb.plan(sb.Images(sys.argv[1]), BUCKETS).pinned_strategy)
    """
    pinned = sb.plan(photos, BUCKETS).pinned_strategy
    old = compute(photos.select(range(6)), tmp_path / "a", strategy=pinned)
    command = [sys.executable, "-c", script, photos.path, tmp_path / "a", stage]
    ran = subprocess.run(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2], check=False)
    assert ran.returncode == -signal.SIGKILL
    after = compute(photos.select(range(6)), tmp_path / "a", Encoder(fails_after=0), pinned)
    assert after.fingerprint == old.fingerprint and not after._store.find_damage()
    cache = compute(photos, tmp_path / "a", encoder := Encoder(), pinned)
    assert sorted(json.loads(ran.stdout) + encoder.seen) == list(range(6, 24))
    assert files(cache) == files(compute(photos, tmp_path / "whole", strategy=pinned))


def test_damaged_results_alone_are_computed_again(photos, tmp_path, monkeypatch):
    def damage(path):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    with pytest.raises(MemoryError):
        compute(photos, tmp_path, Encoder(fails_after=16))
    damage(*tmp_path.glob(".*/*.arrow"))
    monkeypatch.setattr(results, "_SHARD_BYTES", 4000)
    expected = contents(compute(photos, tmp_path / "whole"))
    assert contents(compute(photos, tmp_path, encoder := Encoder())) == expected and len(encoder.seen) == 24
    for data, overwrite in [(photos, True), (photos.select(range(23, -1, -1)), False)]:
        largest = max(sb.Records(tmp_path)._store.manifest.shards, key=lambda shard: shard.rows)
        damage(tmp_path / largest.file)
        cache = compute(
            data, tmp_path, encoder := Encoder(), sb.plan(photos, BUCKETS).pinned_strategy, overwrite=overwrite
        )
        assert contents(cache) == expected[:: 1 if overwrite else -1] and len(encoder.seen) == largest.rows < 24


def test_ranks_share_the_work_and_get_the_store_that_one_would_make(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_SHARD_BYTES", 4000)
    data, started = sb.Images(photos.path, flip=0.5, crop="random"), threading.Barrier(3)
    encoders = [Encoder(before=lambda seen: seen or started.wait(60)) for _ in range(3)]

    def run(rank):
        return compute(data, tmp_path / "shared", encoders[rank], rank=rank, world_size=3)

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

    with pytest.raises(sb.DataError, match=r"sample 7: latents cannot be stored: the value at \[0\] is nan") as caught:
        compute(photos, tmp_path, overflowing)
    assert [problem.file for problem in caught.value.problems] == [photos.place(7)[0]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch["ids"], "must return a dict"),
        (lambda batch: {"x": batch["ids"][1:]}, "'x' must have one value for each of the batch's"),
        (lambda batch: {"x": batch["ids"].mean()}, "but is no list"),
        (lambda batch: batch, "may not return 'indices'"),
        (lambda batch: {"x": batch["ids"], "x_lengths": batch["ids_lengths"] + 1}, "fit no axis of a sample's x"),
        (lambda batch: {"x": batch["ids"], "x_lengths": batch["ids_lengths"] / 2}, "must be a whole number for each"),
        (lambda batch: {f"x{len(batch['ids'])}": batch["ids"]}, "must give the same for every batch"),
        (lambda batch: {"x": [None] * len(batch["ids"])}, "x cannot be stored: None is not a number"),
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


@pytest.mark.parametrize("batch_size", [4, 30])
def test_padding_that_would_be_stored_is_one_warning(texts, tmp_path, batch_size):
    def results(batch):
        trimmed = [row[:length] for row, length in zip(batch["ids"], batch["ids_lengths"], strict=True)]
        return {"padded": batch["ids"], "pooled": batch["ids"].sum(axis=1, keepdims=True), "trimmed": trimmed}

    with pytest.warns(sb.DataWarning, match="the shape of padded follows the batch .* padded_lengths") as caught:
        compute(texts, tmp_path, results, sb.Padded(batch_size=batch_size))
    assert len(caught) == 1


def test_only_a_mended_caption_and_added_photos_are_computed(tmp_path):
    def built(numbers, mended=None):
        for n in numbers:
            picture(20 + n, 70 - n, seed=n).save(tmp_path / "photos" / f"{n}.png")
            (tmp_path / "photos" / f"{n}.txt").write_text("mended" if n == mended else f"photo {n}")
        return sb.Images.build(tmp_path / "photos", tmp_path / "store", overwrite=True, jobs=1)

    (tmp_path / "photos").mkdir()
    compute(built(range(10, 60)), tmp_path / "cache")
    data = built([31], mended=31)
    cache = compute(data, tmp_path / "cache", encoder := Encoder(), sb.AspectBuckets(32, 16, multiple_of=8))
    assert [cache[index]["caption"] for index in encoder.seen] == ["mended"]

    pinned, data = sb.plan(data, BUCKETS).pinned_strategy, built(range(10))
    cache = compute(data, tmp_path / "cache", encoder := Encoder(), pinned)
    assert sorted(cache[index]["caption"] for index in encoder.seen) == [f"photo {n}" for n in range(10)]
    assert files(cache) == files(compute(data, tmp_path / "fresh", strategy=pinned))
    assert cache._subjects().tolist() == data._subjects().tolist()


def test_any_edit_of_subsets_and_mixes_computes_what_is_new_and_gives_a_fresh_cache(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_SHARD_BYTES", 4000)
    chance, pinned, held = np.random.default_rng(0), sb.plan(photos, BUCKETS).pinned_strategy, np.zeros((2, 24), int)
    sources = [photos, sb.Images(photos.path, flip=1)]
    for step in range(4):
        chosen = chance.integers(24, size=(2, 16))
        mix = sb.Mix(map(sb.Images.select, sources, chosen), chance.random(2))
        cache = compute(mix, tmp_path / "cache", encoder := Encoder(), pinned)
        before, held = held, np.array([np.bincount(own, minlength=24) for own in chosen])
        assert len(encoder.seen) == np.maximum(held - before, 0).sum()
        assert files(cache) == files(compute(mix, tmp_path / str(step), strategy=pinned))


def test_new_repeats_or_fewer_samples_compute_nothing_and_leave_other_shards_be(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(results, "_SHARD_BYTES", 2000)
    pinned = sb.plan(photos, BUCKETS).pinned_strategy
    compute(photos, tmp_path, strategy=pinned)
    cache = compute(photos.select(range(1, 24)), tmp_path, Encoder(fails_after=0), pinned)
    assert len(cache) == 23 and cache.built.new_shards <= 1 < cache.built.kept_shards
    mix = sb.Mix([photos.select(range(1, 24))], total=100)
    assert compute(mix, tmp_path, Encoder(fails_after=0), pinned).repeats().tolist() == mix.repeats().tolist()


def test_a_sample_keeps_its_draw_when_it_moves_and_each_copy_has_its_own(photos, tmp_path):
    data, pinned = sb.Images(photos.path, flip=0.5), sb.plan(photos, BUCKETS).pinned_strategy
    old = contents(compute(data.select([5] * 12), tmp_path, strategy=pinned))
    assert len({str(sample) for sample in old}) == 2
    new = compute(data.select([0] + [5] * 12), tmp_path, encoder := Encoder(), pinned)
    assert contents(new)[1:] == old and encoder.seen == [0]


def test_a_sample_is_computed_again_if_its_shape_its_cut_or_its_tokenizer_changes(photos, texts, tmp_path):
    def copy(batch):
        seen.extend(batch["indices"].tolist())
        return {"ids": batch["ids"], "ids_lengths": batch["ids_lengths"]}

    for limit, expected in [(28, range(30)), (26, range(26, 30)), (30, range(26, 30))]:
        seen = []
        cache = compute(texts, tmp_path / "cut", copy, sb.Padded(64, max_length=limit, overlong="truncate"))
        assert sorted(seen) == list(expected) and cache.sizes().max() == limit
    seen, records = [], [{"ids": sample["ids"]} for sample in texts]
    other = sb.Records.build(records, tmp_path / "bytes", fields={"ids": fields.Text(tokenizer="bytes")})
    compute(other, tmp_path / "cut", copy, sb.Padded(64))
    assert len(seen) == 30

    first, second = (sb.AspectBuckets(32, 4, shapes=[(24, 40), (width, 24)]) for width in (32, 40))
    compute(photos, tmp_path / "shapes", strategy=first)
    compute(photos, tmp_path / "shapes", encoder := Encoder(), second)
    moved = (sb.plan(photos, first).sample_shapes != sb.plan(photos, second).sample_shapes).any(axis=1)
    assert sorted(encoder.seen) == np.flatnonzero(moved).tolist() and 0 < moved.sum() < 24


def test_data_without_keys_must_stay_the_same_as_a_whole(tmp_path):
    def call(samples, **options):
        data = sb.wrap(samples, [1] * len(samples), lambda own, _: {"n": np.array(own)})
        return compute(data, tmp_path, dict, sb.Padded(4), **options)

    assert not call([5, 6]).built.unchanged and call([5, 6]).built.unchanged
    with pytest.raises(sb.DataError, match="data changed from"):
        call([4, 5, 6])
    assert call([4, 5, 6], overwrite=True).column("n").tolist() == [4, 5, 6]


@pytest.mark.parametrize("edited", ["function", "transform"])
def test_an_edited_text_needs_overwrite_and_no_text_leaves_it_to_the_version(photos, tmp_path, edited):
    def call(script, *, has_text=True, **options):
        path = tmp_path / f"script{len(list(tmp_path.iterdir()))}.py"
        path.write_text(script)
        names = runpy.run_path(str(path))
        if not has_text:
            path.unlink()
        data = sb.Images(photos.path, transform=names["transform"]).select([0, 1])
        return compute(data, tmp_path / "cache", names["function"], **options)

    script = """
def transform(image, seed):
    return image.rotate(0)
function, other = lambda batch: {"x": batch["pixel_values"][:, 0]}, "the rest of the line"
"""
    old = call(script)
    assert call("# A comment.\n" + script.replace("the rest", "more")).built.unchanged
    script = script.replace(*{"function": ("[:, 0]", "[:, 1]"), "transform": ("(0)", "(180)")}[edited])
    with pytest.raises(sb.DataError, match=f"the source of {edited} changed"):
        call(script)
    assert call(script, has_text=False).built.unchanged
    assert contents(call(script, overwrite=True)) != contents(old)


@pytest.mark.parametrize(
    ("shape", "axes", "kept"),
    [
        ((512, 50), None, (512, 40)),
        ((8, 64), None, (8, 40)),
        ((80, 3000), None, "fit several axes .* axes={'z': 0} or axes={'z': 1}"),
        ((77, 768), {"z": 0}, (40, 768)),
        ((512, 64), None, "fit several axes .* axes={'z': 1}"),
        ((50, 50), None, "fit several axes"),
        ((512, 64), {"z": 1}, (512, 40)),
        ((50, 50), {"z": -1}, (50, 40)),
        ((8, 64), {"z": 0}, "fit no axis 0"),
        ((512, 50), {"y": 1}, "axes names 'y'"),
    ],
)
def test_lengths_trim_the_axis_that_they_fit(texts, tmp_path, shape, axes, kept):
    whole = np.random.default_rng(0).random((2, *shape))

    def encode(batch):
        return {"z": whole[batch["indices"]], "z_lengths": np.array([40, 50])[batch["indices"]]}

    if isinstance(kept, str):
        with pytest.raises(ValueError, match=kept):
            compute(texts.select([0, 1]), tmp_path, encode, sb.Padded(64), axes=axes)
        return
    cache = compute(texts.select([0, 1]), tmp_path, encode, sb.Padded(64), axes=axes)
    assert np.array_equal(cache[0]["z"], whole[0, : kept[0], : kept[1]]) and cache.sizes().tolist() == [40, 50]
    assert sb.Loader(cache, sb.Padded(batch_size=2))[0]["z"].shape == (2, *(50 if n == 40 else n for n in kept))


def test_a_run_stopped_at_its_very_end_leaves_no_scratch_after_the_next_call(photos, tmp_path, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(Computation, "_clear_up", lambda self: 1 / 0)
        compute(photos, tmp_path)
    assert list(tmp_path.glob(".*/*.arrow"))
    assert compute(photos, tmp_path, Encoder(fails_after=0)).built.unchanged and not list(tmp_path.glob(".*"))


def test_caches_of_photos_are_weighed_by_samples_as_their_photos_are(photos, tmp_path):
    data = photos.select(photos.repeats() == 1)
    caches = [compute(data, tmp_path / str(n), strategy=sb.AspectBuckets(n, 4, multiple_of=8)) for n in (32, 64)]
    for mix in (sb.Mix(caches, [0.5, 0.5]), sb.Mix([sb.Mix(caches[:1]), caches[1].select(range(6))], [0.5, 0.5])):
        assert mix.repeats().tolist() == [1] * 12
    phase = sb.Phase(48, sb.Padded(batch_size=1), weights={"a": 1, "b": 1})
    with pytest.warns(sb.DataWarning, match="would repeat"):
        stream = sb.Stream({"a": caches[0], "b": caches[1]}, [phase], workers=0)
    assert sum(batch["indices"][0] < 6 for batch in stream) == pytest.approx(24, abs=2)


def test_an_update_carries_over_every_sort_of_result(texts, tmp_path):
    def varied(batch):
        ids, n = batch["ids"], batch["ids_lengths"]
        arrays = {"z": np.stack([ids] * 40, axis=1), "z_lengths": n - 1, "none": np.zeros((len(n), 0), np.float16)}
        return {**arrays, "mask": ids[:, :1] > 3, "half": n / 2, "odd": n % 2 == 1, "name": n.astype(str)}

    compute(texts.select(range(0, 30, 2)), tmp_path / "a", varied, sb.Padded(64), axes={"z": 1})
    cache, fresh = (compute(texts, tmp_path / name, varied, sb.Padded(64), axes={"z": 1}) for name in "ab")
    assert files(cache) == files(fresh) and cache[0]["z"].shape == (40, 0)
    assert contents(cache)[2] == {
        "z": [[3, 4]] * 40,
        "none": [],
        "mask": [False],
        "half": 1.5,
        "odd": True,
        "name": "3",
    }


def test_a_mix_of_caches_holds_out_the_photos_that_their_store_does(photos, tmp_path):
    caches = [compute(sb.Images(photos.path, flip=0.5), tmp_path / str(seed), seed=seed) for seed in range(3)]
    for part, expected in zip(sb.Mix(caches).split(0.3), photos.split(0.3), strict=True):
        batches = sb.Loader(part, sb.Padded(batch_size=8), shuffle=False)
        assert {text for batch in batches for text in batch["caption"]} == {photo["caption"] for photo in expected}
