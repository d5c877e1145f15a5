import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.core.extras import MissingExtraError, require
from snugbatch.core.files import replacing
from snugbatch.core.randomness import draws, permutation, stream_key, uniforms

WORD = 2**64


def plain_draw(key, sample, copy):
    def mix(bits):
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % WORD
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % WORD
        return bits ^ bits >> 31

    return mix((mix((key + sample * 0x9E3779B97F4A7C15) % WORD) + (copy + 1) * 0xD1B54A32D192ED03) % WORD)


@given(st.integers(0, WORD - 1), st.integers(0, 2**62), st.integers(0, 2**20))
def test_draws_equal_the_plain_twin(key, sample, copy):
    assert draws(np.uint64(key), [sample], copy).tolist() == [plain_draw(key, sample, copy)]


@given(st.integers(0, WORD - 1), st.integers(0, 30))
def test_permutations_equal_the_plain_twin(key, length):
    items = list(range(length))
    for i in range(length - 1, 0, -1):
        j = int((plain_draw(key, i, 0) >> 11) * 2.0**-53 * (i + 1))
        items[i], items[j] = items[j], items[i]
    assert permutation(np.uint64(key), length).tolist() == items


def test_streams_are_uniform_and_unrelated():
    keys = [stream_key(0, 1, "a"), stream_key(1, 0, "a"), stream_key(0, 1, "b")]
    streams = [uniforms(key, np.arange(20_000)) for key in keys] + [uniforms(keys[0], np.arange(20_000), 1)]
    assert np.abs(np.corrcoef(streams) - np.eye(4)).max() < 0.03
    assert all(np.abs(np.histogram(stream, 10, (0, 1))[0] - 2000).max() < 200 for stream in streams)


def test_offsets_are_64_bit_whatever_the_lengths_are():
    ragged = sb.Ragged.from_lengths(np.empty(0), np.full(3, 900_000_000, np.int32))
    assert ragged.offsets.tolist() == [0, 900_000_000, 1_800_000_000, 2_700_000_000]


@given(st.lists(st.lists(st.integers(0, 9)), min_size=1), st.data())
def test_ragged_rows(rows, data):
    ragged = sb.Ragged.from_rows(rows, np.int32)
    chosen = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1)))
    assert (
        [row.tolist() for row in ragged.take(chosen)]
        == [ragged[i].tolist() for i in chosen]
        == [rows[i] for i in chosen]
    )


def test_a_data_error_lists_errors_first_and_pickles():
    problems = [sb.Problem("a.txt", None, "odd", "warning"), sb.Problem("a.txt", 3, "wrong")]
    error = pickle.loads(pickle.dumps(sb.DataError("Mend it.", problems)))
    assert (str(error), error.problems) == ("a.txt:3: wrong\na.txt: warning: odd\nMend it.", problems)


def test_a_file_is_whole_or_as_it_was(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "a") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_a_missing_extra_gives_the_install_command():
    with pytest.raises(MissingExtraError, match=r'Reading X needs absent_module.*pip install "snugbatch\[x\]"'):
        require("absent_module", extra="x", purpose="Reading X")
