import io
import json
import random
from functools import cache

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from subword_nmt.apply_bpe import BPE
from subword_nmt.learn_bpe import learn_bpe

import snugbatch as sb
from snugbatch.bpe import stats
from snugbatch.bpe.encoding import with_vocabulary
from tests.bpe.samples import corpus, load_text, texts, train, trained


@cache
def learnt_codes():
    codes = io.StringIO()
    learn_bpe(io.StringIO("\n".join(corpus())), codes, 60)
    return codes.getvalue()


def from_codes(codes):
    return sb.Tokenizer.from_json(json.dumps({"codes": codes}))


@cache
def learnt():
    return from_codes(learnt_codes()), BPE(io.StringIO(learnt_codes()))


def segmented(tokenizer, text, **options):
    return stats.marked_pieces(tokenizer, tokenizer.encode(text, **options))


@given(texts)
def test_pieces_are_subword_nmts_and_only_spacing_is_lost(text):
    ours, theirs = learnt()
    line = text.replace("\r", " ").replace("\n", " ")
    assert segmented(ours, text) == theirs.segment(line)
    assert ours.decode(ours.encode(text, dropout=0.3)) == " ".join(filter(None, line.split(" ")))


def test_codes_saved_as_tokenizer_json_give_the_same_ids(tmp_path):
    ours = learnt()[0]
    ours.save(tmp_path)
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for same in (sb.Tokenizer.load(tmp_path), sb.Tokenizer.from_json(theirs.to_str())):
        assert same.to_json() == ours.to_json()

    @given(texts)
    def agree(text):
        ids = ours.encode(text).tolist()
        assert (theirs.encode(text).ids, theirs.decode(ids)) == (ids, ours.decode(ids))

    agree()


@st.composite
def any_codes(draw):
    """In any order, with repeats, and in both versions."""
    header = draw(st.sampled_from(["#version: 0.2\n", ""]))
    stems = st.text("aé", min_size=1, max_size=2)
    rights = stems | stems.map("{}</w>".format) | st.just("</w>")
    return header + "".join(
        f"{left} {right}\n" for left, right in draw(st.lists(st.tuples(stems, rights), min_size=1, max_size=25))
    )


@given(any_codes(), st.text("aaéé ü", max_size=30))
def test_any_codes_give_subword_nmts_pieces_and_save_again(codes, text):
    ours = from_codes(codes)
    expected = BPE(io.StringIO(codes)).segment(text)
    assert segmented(ours, text) == expected
    assert BPE(io.StringIO(json.loads(ours.to_json())["codes"])).segment(text) == expected


@given(any_codes(), st.text("aaéé ü", max_size=30), st.randoms())
def test_a_vocabulary_gives_its_ids_and_dropout_adds_no_unknown(codes, text, draw):
    pieces = BPE(io.StringIO(codes)).segment(text).split()
    candidates = sorted({*pieces, "a", "a@@", "é", "é@@", "ü", "ü@@"})
    vocabulary = ["<pad>", "<unk>", "<eos>", *(piece for piece in candidates if draw.random() < 0.8)]
    ours = sb.Tokenizer.from_json(with_vocabulary(from_codes(codes), vocabulary).to_json())
    expected = [vocabulary.index(piece) if piece in vocabulary else 1 for piece in pieces]
    assert ours.encode(text).tolist() == expected
    for dropout in (0.4, 1.0):
        ids = ours.encode(text, dropout=dropout).tolist()
        assert ids.count(1) <= expected.count(1)
        assert 1 in expected or ours.decode(ids) == " ".join(text.split())


def test_dropout_takes_apart_what_the_vocabulary_lacks():
    codes = from_codes("#version: 0.2\na b\nab c</w>\n")
    ours = with_vocabulary(codes, ["<pad>", "<unk>", "<eos>", "abc", "a@@", "b@@", "c"])
    rows = ours.encode_batch(["abc"] * 4000, dropout=0.5)
    assert {tuple(row) for row in rows} == {(3,), (4, 5, 6)}
    assert np.mean(rows.lengths == 1) == pytest.approx(0.25, abs=0.03)
    assert (ours.pad_id, ours.unk_id, ours.eos_id, ours.vocab_size) == (0, 1, 2, 7)


def test_dropout_makes_as_many_pieces_as_subword_nmts():
    ours, theirs = learnt()
    lines = [line for line in corpus(3000) if line.isascii()] * 8
    random.seed(0)
    expected = sum(len(theirs.segment(line, dropout=0.2).split()) for line in lines)
    assert len(ours.encode_batch(lines, dropout=0.2).values) == pytest.approx(expected, rel=0.02)


def test_codes_as_people_save_them_are_saved_clean(tmp_path):
    untidy = f"\n {learnt_codes()}".replace("\n", " \r\n\r\n").rstrip().encode("utf-16")
    load_text(tmp_path, "codes", untidy).save(tmp_path / "clean", "subword-nmt")
    assert (tmp_path / "clean").read_text("utf-8") == learnt_codes()


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ("#version: 0.2\na b\na b c\n", "codes:3: a merge must be two symbols with a space between them, not 'a b c'"),
        ("Once upon a time", "codes: this is no tokenizer.json, .* it starts with 'Once upon a time'"),
        ("a b\nab", "codes:2: a merge must be two symbols"),
        ("#version: 0.2\na</w> b\n", "codes:2: the merge 'a</w> b' has </w>, the end of a word, inside a word"),
        ("#version: 0.3\na b\n", "does not implement version '0.3'"),
        ("#version: 0.2\nĠ t\nĠ a\n", "merges.txt"),
    ],
)
def test_malformed_codes_are_refused(tmp_path, codes, message):
    with pytest.raises(sb.DataError, match=message):
        load_text(tmp_path, "codes", codes)


def test_codes_and_other_tokenizers_do_not_mix(tmp_path):
    with pytest.raises(ValueError, match="would change the encoding: subword-nmt marks the end of each word"):
        trained("spaces").save(tmp_path / "codes", "subword-nmt")
    with pytest.raises(
        ValueError, match="would change the encoding: the codes use 'ab' before the merge that makes it"
    ):
        from_codes("#version: 0.2\nab a\na b\n").save(tmp_path / "tokenizer.json")
    with pytest.raises(ValueError, match=r"only if they are of version 0\.2"):
        from_codes("a b\n").save(tmp_path / "tokenizer.json")
    with pytest.raises(ValueError, match="codes cannot be a base"):
        train(["abc"], base=learnt()[0])
    with pytest.raises(ValueError, match="a vocabulary goes with subword-nmt codes"):
        with_vocabulary(trained(), ["<pad>", "<unk>"])


def test_sltunets_codes(outside_data):
    folder = outside_data / "legacy/sltunet"
    ours, expected = sb.Tokenizer.load(folder / "codes.bpe"), json.loads((folder / "expected.json").read_text("utf-8"))
    assert {word: segmented(ours, word) for word in expected["segmentation"]} == expected["segmentation"]
    assert segmented(ours, expected["full_dropout"]["line"], dropout=1.0) == expected["full_dropout"]["result"]
    for line in (folder / "train.tgt").read_text("utf-8").splitlines():
        assert segmented(ours, line.replace("@@ ", "")) == line
