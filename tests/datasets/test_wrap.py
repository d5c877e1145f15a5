import numpy as np
import pytest

import snugbatch as sb


def pad_audio(clips, batch):
    audio = np.zeros((len(clips), *batch.shape), np.float32)
    for row, (clip, (length,)) in enumerate(zip(clips, batch.lengths, strict=True)):
        audio[row, :length] = clip[:length]
    return {"audio": audio, "indices": batch.indices[~batch.filler]}


def test_any_dataset_gets_budgets_equal_steps_and_resume():
    lengths = np.random.default_rng(0).integers(1, 50, 101)
    data = sb.wrap([np.full(length, i) for i, length in enumerate(lengths)], lengths, pad_audio)
    ranks = [list(sb.Loader(data, sb.Padded(128), world_size=3, rank=rank)) for rank in range(3)]
    batches = [batch for rank in ranks for batch in rank]
    assert len({len(rank) for rank in ranks}) == 1
    assert max(batch["audio"].size for batch in batches) <= 128
    assert sorted(int(first) for batch in batches for first in batch["audio"][:, 0]) == list(range(101))


def test_a_failing_sample_is_named():
    data = sb.wrap({0: "a", 2: "c"}, [1, 1], pad_audio)
    with pytest.raises(KeyError, match="while loading sample 1"):
        list(sb.Loader(data, sb.Padded(8)))


def test_the_fingerprint_follows_the_sizes_and_the_name_given():
    def fingerprint(sizes, **options):
        return sb.wrap("ab", sizes, pad_audio, **options).fingerprint

    assert fingerprint([1, 2]) == fingerprint(np.array([1, 2], np.int16))
    assert len({fingerprint([1, 2]), fingerprint([2, 1]), fingerprint([1, 2], fingerprint="v2")}) == 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("abc", [1, 2], pad_audio), "2 sizes for 3 samples"),
        (("ab", [1, -2], pad_audio), "-2"),
        (("ab", [1, 2], None), "collate must be"),
        ((iter("ab"), [1, 2], pad_audio), r"dataset\[i\]"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        sb.wrap(*arguments)


def test_an_overlong_sample_is_named_once():
    with pytest.raises(sb.DataError, match=r"^sample 1: length 9, but the budget is 8"):
        sb.plan(sb.wrap("ab", [1, 9], print), sb.Padded(8))


def test_sizes_that_lie_on_their_side_are_refused():
    with pytest.raises(ValueError, match="transposing"):
        sb.wrap("ab", np.ones((2, 3000), int), pad_audio)
