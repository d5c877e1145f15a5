import string
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.core import utf8
from snugbatch.core.problems import DataWarning
from snugbatch.tokenizing.alphabet import NORMALIZATIONS, Alphabet, normalized, tidy_alphabet
from tests.images.pictures import write_files

texts = st.text(st.characters(codec="utf-8") | st.sampled_from("az\u0301\u0302ế\u212b\u200c\u1100\u1161"), min_size=1)


@given(st.lists(texts, min_size=1), st.sampled_from(NORMALIZATIONS))
def test_a_learnt_alphabet_round_trips_its_labels_and_is_the_same_when_reused(labels, form):
    labels = [normalized(label, form) for label in labels]
    learnt = "".join(sorted(set("".join(labels))))
    alphabet = Alphabet(learnt)
    ids = alphabet.encode(*utf8.as_spans(utf8.from_strings(labels)), allow_special=False)
    assert list(map(alphabet.decode, ids)) == labels
    assert tidy_alphabet(learnt, form) == learnt


def test_an_unknown_character_is_named_before_the_first_batch(build, tmp_path):
    annotations = "a.png\tcafe\n" * 6 + "a.png\tcaf§\n"
    with pytest.raises(sb.DataError) as caught:
        build(annotations, alphabet=string.ascii_lowercase)
    assert f"{tmp_path}/labels.txt:7: the label 'caf§' has '§' (U+00A7), which the alphabet lacks" in str(caught.value)


def test_two_spellings_get_one_id(build):
    annotations = "a.png\t\u1ebf\nb.png\te\u0302\u0301\n"
    data = build(annotations, alphabet="e\u1ebf")
    assert [line["ids"].tolist() for line in data] == [[1, 5, 2]] * 2
    assert sb.Lines(data.path).encode("e\u0302\u0301").tolist() == [1, 5, 2]
    with pytest.raises(sb.DataError, match=r'labels.txt:2: .*U\+0302.* normalisation, so pass normalize="NFC"'):
        build(annotations, out="off", alphabet="e\u1ebf", normalize=None)


def test_an_alphabet_saved_in_decomposed_form_keeps_its_ids():
    assert tidy_alphabet(unicodedata.normalize("NFD", "aàáeế"), "NFC") == "aàáeế"
    assert tidy_alphabet("a\u212bz\u0301", "NFC") == "aÅz\u0301"


def test_a_repeated_character_takes_its_last_id(build):
    with pytest.warns(DataWarning, match=r"repeats 'a' \(U\+0061\)"):
        assert build("a.png\tab", alphabet="aba")[0]["ids"].tolist() == [1, 6, 5, 2]


def test_an_alphabet_is_reused_for_validation(build, tmp_path):
    train = build("a.png\tcab\nb.png\tz y\n")
    assert (train.alphabet, train.vocab_size) == (" abcyz", 10)
    write_files(tmp_path, {"chars.txt": "\ufeff \r\na\r\nbcyz\r\n", "vocab.json": '{"chars": " abcyz"}'})
    given = [train.alphabet, list(train.alphabet), train, train.path, tmp_path / "chars.txt", tmp_path / "vocab.json"]
    for number, alphabet in enumerate(given):
        assert build("c.png\tzb", out=f"validation{number}", alphabet=alphabet)[0]["ids"].tolist() == [1, 9, 6, 2]


def test_bad_alphabets(build, tmp_path):
    with pytest.raises(ValueError, match="alphabet is empty"):
        build("a.png\ta", alphabet="")
    with pytest.raises(TypeError, match="alphabet must be a string of characters, a Lines or a Path"):
        build("a.png\ta", alphabet={"a", "b"})
    with pytest.raises(sb.DataError, match=r"vocab.json: holds no alphabet"):
        build("a.png\ta", alphabet=write_files(tmp_path, {"vocab.json": '{"a": 4}'}) / "vocab.json")
    for path in (tmp_path / "vocab.json", build("a.png\ta", out="train").path):
        with pytest.raises(ValueError, match=r"is a path, but a string is taken as .* \(--alphabet-from\)"):
            build("a.png\ta", alphabet=str(path), skip_bad=True)


def test_decoding(build):
    data = build("a.png\tabc")
    assert data.decode([1, 4, 3, 6, 2, 5]) == "a*c"
    assert data.decode(np.array([[4, 5, 2], [1, 6, 0]])) == data.decode([np.array([4, 5]), [6]]) == ["ab", "c"]
    with pytest.raises(ValueError, match="id 7 is unknown: the ids of labels run from 0 to 6"):
        data.decode([7])
    with pytest.raises(ValueError, match=r"'d' \(U\+0064\)"):
        data.encode("d")
