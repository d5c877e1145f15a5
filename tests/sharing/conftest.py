import numpy as np
import pytest

import snugbatch as sb

SYSTEM = list(range(1, 41))


def prompts(rng, count):
    """They fork at once, at each rung of the ladder and between two, or not at all."""
    starts = [[], SYSTEM[:5], SYSTEM, [*SYSTEM, *range(50, 62)], [*SYSTEM[:35], *range(70, 90)]]
    return [starts[rng.integers(len(starts))] + rng.integers(1, 3, rng.integers(3)).tolist() for _ in range(count)]


def dialogues(out, seed, count=120, **options):
    """Each sample's first target is an id of its own."""
    rng, records = np.random.default_rng(seed), []
    for number, prompt in enumerate(prompts(rng, count)):
        answer = [1000 * (seed + 1) + number, *rng.integers(1, 9, rng.integers(1, 12)).tolist()]
        labels = [-100] * len(prompt) + answer
        records.append({"input_ids": prompt + answer + [7, 8], "labels": [*labels, -100, 8]})
    return sb.Tokens.build(records, out, jobs=1, **options)


@pytest.fixture(scope="session")
def tokens(tmp_path_factory):
    return dialogues(tmp_path_factory.mktemp("sharing") / "tokens", 0, shard_bytes=8000)


@pytest.fixture(scope="session")
def closed(tmp_path_factory):
    """Truncation writes its EOS over the last token that it keeps."""
    return dialogues(tmp_path_factory.mktemp("sharing") / "closed", 1, eos=9)


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    rng = np.random.default_rng(2)

    def answer(first):
        return [first, *rng.integers(1, 9, rng.integers(12)).tolist()]

    records = [
        {"prompt_ids": [*prompt, 3], "chosen_ids": answer(100 + number), "rejected_ids": answer(500 + number)}
        for number, prompt in enumerate(prompts(rng, 60))
    ]
    return sb.Preferences.build(records, tmp_path_factory.mktemp("sharing") / "pairs", jobs=1)
