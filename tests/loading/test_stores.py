"""The loader on real stores."""

from itertools import islice

import numpy as np
import pytest

import snugbatch as sb
from tests.loading.toys import plain, saved

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# Ids that appear once each, so that a batch says which tokens it holds.
DOCUMENTS = np.split(np.arange(1, 601), [3, 50, 51, 58, 200, 210, 230, 400, 401, 420, 490, 555])


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    records = [{"tokens": document.tolist()} for document in DOCUMENTS]
    return sb.Tokens.build(records, tmp_path_factory.mktemp("tokens") / "store", jobs=1)


@pytest.fixture(scope="module")
def pairs_path(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0)
    lines = [" ".join(rng.choice(["lower", "newest", "widest"], rng.integers(1, 7))) + "\n" for _ in range(60)]
    (folder / "text").write_text("".join(lines))
    tokenizer = sb.Tokenizer.train(texts=lines, vocab_size=280)
    sides = {"source_tokenizer": tokenizer, "target_tokenizer": tokenizer}
    return sb.Pairs.build(folder / "text", folder / "text", folder / "store", jobs=1, **sides).path


@pytest.mark.parametrize("method", ["fit", "concat"])
def test_half_delivered_documents_are_finished_under_other_settings(tokens, method):
    delivered, state = [], None
    for capacity, ranks, steps in [(32, 1, 5), (20, 3, 2), (64, 2, None)]:
        strategy = sb.Packed(capacity, method=method, overlong="split")
        for rank in range(ranks):
            loader = sb.Loader(tokens, strategy, rank=rank, world_size=ranks)
            if state:
                loader.load_state_dict(state)
            delivered += [batch["input_ids"].ravel() for batch in islice(loader, steps)]
        state = saved(loader)
    ids = np.concatenate(delivered)
    assert np.sort(ids[ids > 0]).tolist() == list(range(1, 601))


def test_samples_left_without_a_target_are_reported_once_when_the_loader_is_made(tmp_path):
    data = sb.Tokens.build([{"tokens": [1, 2, 3]}, {"tokens": [-1, -2, -3, -4, 5]}], tmp_path / "store", jobs=1)
    with pytest.warns(UserWarning, match=r"truncation leaves 1 sample with no target.*\(sample 1\)"):
        loader = sb.Loader(data, sb.Packed(4, overlong="truncate"))
    assert [len(list(loader)) for _ in range(2)] == [2, 2]


def test_a_new_mix_weight_waits_for_the_end_of_the_epoch(tokens):
    def loader(weight):
        mix = sb.Mix([tokens.select(range(6)), tokens.select(range(6, 13))], weights=[weight, 1])
        return sb.Loader(mix, sb.Packed(32, overlong="split"), workers=0)

    old = loader(1)
    first, *_, last = (saved(old) for _ in old)
    with pytest.raises(sb.DataError, match="other sizes or repeats"):
        loader(3).load_state_dict(first)
    new = loader(3)
    new.load_state_dict(last)
    assert (new.epoch, new.step) == (1, 0)


@pytest.mark.parametrize("options", [{"workers": 3}, {"worker_type": "process", "start_method": "fork"}])
def test_dropout_is_the_same_for_any_workers(pairs_path, options):
    data = sb.Pairs(pairs_path, dropout=0.3)
    inline, loader = sb.Loader(data, sb.Padded(100), workers=0), sb.Loader(data, sb.Padded(100), **options)
    for _ in range(2):
        assert plain(loader) == plain(inline)


def test_a_drawn_size_falls_back_when_a_resume_lowers_the_budget(pairs_path):
    data = sb.Pairs(pairs_path, dropout=0.5)
    budget = int(sb.Pairs(pairs_path).sizes().max())
    assert data.sizes().max() > budget
    seen, state = [], None
    for strategy, steps in [(sb.Padded(100), 2), (sb.Padded(budget), 3), (sb.Padded(budget), None)]:
        loader = sb.Loader(data, strategy, workers=0)
        if state:
            loader.load_state_dict(state)
        for batch in islice(loader, steps):
            assert max(batch["source"].size, batch["target"].size) <= strategy.budget
            seen += batch["indices"].tolist()
        state = saved(loader)
    assert sorted(seen) == list(range(60))
