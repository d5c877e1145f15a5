import numpy as np
import pytest
import tokenizers

import snugbatch as sb

WORDS = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(196))]
MASK = 3


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("masking"), np.random.default_rng(0)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:4])
    tokenizer.save(str(folder / "tokenizer.json"))
    records = [[1, *rng.integers(4, 200, length).tolist(), 2] for length in rng.integers(5, 200, 400)]
    return sb.Tokens.build(records, folder / "store", tokenizer=folder / "tokenizer.json", jobs=1).path


def by_sample(store, strategy, epoch=0, **options):
    """Each sample's inputs and labels, as two rows."""
    loader = sb.Loader(sb.Tokens(store, masking=0.15, extras=["indices", "segment_ids"]), strategy, **options)
    loader.set_epoch(epoch)
    pieces = []
    for batch, plan in zip(loader, loader.plan.batches(), strict=True):
        real = batch["segment_ids"] > 0
        assert (batch["labels"][~real] == -100).all()
        both = np.split(np.stack([batch["input_ids"][real], batch["labels"][real]]), plan.lengths.cumsum()[:-1], 1)
        assert all((rows[1] == -100).all() for rows, filler in zip(both, plan.filler, strict=True) if filler)
        starts = np.zeros(len(plan)) if plan.starts is None else plan.starts
        pieces += [piece[:3] for piece in zip(plan.indices, starts, both, plan.filler, strict=True) if not piece[3]]
    return np.concatenate([rows for _, _, rows in sorted(pieces, key=lambda piece: piece[:2])], 1)


def test_the_masks_are_berts(store):
    ids = np.concatenate([sample["tokens"] for sample in sb.Tokens(store)])
    inputs, labels = by_sample(store, sb.Padded(2048))
    chosen = labels != -100
    assert np.array_equal(np.where(chosen, labels, inputs), ids)
    assert not chosen[ids < 4].any()
    assert chosen[ids >= 4].mean() == pytest.approx(0.15, abs=0.006)
    shown, hidden = inputs[chosen], labels[chosen]
    assert [(shown == MASK).mean(), (shown == hidden).mean()] == pytest.approx([0.8, 0.1], abs=0.015)
    assert len(np.unique(shown[shown != hidden])) > 170


def test_masks_depend_on_seed_and_epoch_and_on_no_batching(store):
    first = by_sample(store, sb.Padded(2048))
    for strategy in (sb.Padded(batch_size=7, tail="fill"), sb.Packed(64, rows=8, overlong="split", multiple_of=4)):
        assert np.array_equal(by_sample(store, strategy), first)
    for options in ({"epoch": 1}, {"seed": 1}):
        assert ((by_sample(store, sb.Padded(2048), **options)[1] >= 0) & (first[1] >= 0)).mean() < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"masking": 0.15}, r"tokenizer has no \[MASK\] or <mask>; give the token's mask_id"),
        ({"masking": 0, "mask_id": 1}, "masking is 0, which leaves no target"),
        ({"masking": 15, "mask_id": 1}, "masking must be"),
        ({"masking": 0.15, "mask_id": 1, "extras": "attention_mask"}, "masking makes its own labels and looks both"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        sb.Tokens(sb.Tokens.build([{"text": "a"}], tmp_path / "store", tokenizer="bytes", jobs=1).path, **options)
