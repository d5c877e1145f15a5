from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.core.utf8 import from_strings
from snugbatch.tokenizing.vocabulary import Vocabulary, count_tokens
from tests.pairs.corpus import batches, build, every_piece, segmenter, sentences, texts_of, with_codes, write


def ids_of(data, side="source"):
    return [pair[side].tolist() for pair in data]


def test_a_learnt_vocabulary_has_the_most_frequent_first(tmp_path):
    data = build(tmp_path, ["b a a", "c b a d"], ["x", "y y"])
    assert list(data.source_vocab) == ["<pad>", "<unk>", "<eos>", "a", "b", "c", "d"]
    assert ids_of(data) == [[4, 3, 3, 2], [5, 4, 3, 6, 2]]
    assert ids_of(data, "target") == [[4, 2], [3, 3, 2]]
    assert (data.vocab_sizes, data.pad_ids, data.source_tokenizer) == ((7, 5), (0, 0), None)


CHARACTERS = [chr(code) for code in range(0x3100)]


@given(st.lists(st.text("ab\0é\u200b \t\xa0\u2028", max_size=8), max_size=6))
@example([f"a{character}b" for character in [*CHARACTERS, "\ufeff"]])
def test_tokens_are_those_of_str_split(texts):
    counts = Counter(" ".join(texts).split())
    assert list(count_tokens(from_strings(texts)).items()) == list(counts.items())
    vocabulary = Vocabulary(list(counts)[::2])
    expected = [list(map(vocabulary.id_of, text.split())) for text in texts]
    assert [row.tolist() for row in vocabulary.encode_batch(texts)] == expected


@pytest.mark.parametrize(
    "content",
    [b"b\na\n", b"<pad>\n<unk>\n<eos>\nb\na\n", b"b\n<eos>\nb\n\na", b"b 7\na\t3\n", "b\r\na\r\n".encode("utf-16")],
)
def test_a_vocabulary_file_is_numbered_from_three(tmp_path, content):
    assert ids_of(build(tmp_path, ["a b"], ["x"], source_vocab=write(tmp_path / "vocab", content))) == [[4, 3, 2]]


def test_what_is_no_vocabulary_is_refused(tmp_path):
    with pytest.raises(sb.DataError, match="vocab:2: 'e n</w>' is not one token"):
        build(tmp_path, ["a"], ["x"], source_vocab=write(tmp_path / "vocab", ["a", "e n</w>"]))
    with pytest.raises(ValueError, match="must run on without a gap"):
        build(tmp_path, ["a"], ["x"], source_vocab={"a": 0})


@pytest.mark.parametrize("lend", ["object", "path", "vocabulary", "mapping", "saved", "as tokenizer"])
def test_a_validation_set_takes_the_training_vocabularies_and_counts_what_they_lack(tmp_path, lend):
    train = build(tmp_path, ["a b b"], ["x y"], out="train")
    options = {}
    for side in ("source", "target"):
        vocab = getattr(train, f"{side}_vocab")
        vocab.save(tmp_path / f"{side}.txt")
        mapping = {token: number for number, token in enumerate(vocab)}
        given = {"path": train.path, "vocabulary": vocab, "mapping": mapping, "saved": tmp_path / f"{side}.txt"}
        options[f"{side}_{'tokenizer' if lend == 'as tokenizer' else 'vocab'}"] = given.get(lend, train)
    with pytest.warns(UserWarning, match=r"train\.src:2: warning: 3 unknown source tokens .* 'b c c'"):
        val = build(tmp_path, ["a", "b c c", "d"], ["y", "x", "y"], **options)
    assert ids_of(val) == [[4, 2], [3, 1, 1, 2], [1, 2]]
    assert ids_of(val, "target") == [[4, 2], [3, 2], [4, 2]]
    assert (val.summary()["source_unknown_tokens"], val.summary()["target_unknown_tokens"]) == (3, 0)
    assert len(sb.Mix([train, val])) == 4


def test_ids_past_16_bits_come_back(tmp_path):
    data = build(tmp_path, ["w69997"], ["x"], source_vocab=[f"w{i}" for i in range(70_000)])
    assert batches(data, sb.Padded(8))[0]["source"].tolist() == [[70_000, 2]]


@pytest.fixture(scope="module")
def tokenizer():
    return sb.Tokenizer.train(texts=sentences(100), vocab_size=330, special=["<eos>", "<pad>"])


def test_a_tokenizer_may_be_an_object_a_path_or_a_store(tmp_path, tokenizer):
    source, target = ["می\u200cروم  morgen <eos>", "regen"], ["నమస్తే", "wind "]
    tokenizer.save(tmp_path / "tokenizer.json")
    first = build(tmp_path, source, target, source_tokenizer=tokenizer, target_tokenizer=tmp_path / "tokenizer.json")
    again = build(tmp_path, source, target, source_tokenizer=first, target_tokenizer=str(first.path), out="again")
    assert ids_of(first) == [[*tokenizer.encode(line), tokenizer.eos_id] for line in source]
    assert texts_of(first) == list(zip(source, target, strict=True))
    assert first.pad_ids == (tokenizer.pad_id,) * 2
    assert sb.Pairs(first.path).target_tokenizer.to_json() == tokenizer.to_json()
    assert again.fingerprint == first.fingerprint
    batch = batches(first, sb.Padded(batch_size=2), shuffle=False)[0]
    assert sorted(first.decode(batch["target"])) == sorted(target)


def test_a_tokenizer_without_eos_gets_none(tmp_path):
    data = build(tmp_path, ["abcdef"], ["é"], source_tokenizer="bytes", target_tokenizer="bytes")
    assert ids_of(data, "target") == [[0xC3, 0xA9]]
    assert batches(data, sb.Padded(3, overlong="truncate"))[0]["source"].tolist() == [[97, 98, 99]]


def test_id_0_is_text_where_a_tokenizer_has_no_padding_of_its_own(tmp_path):
    tokenizer = sb.Tokenizer.train(texts=sentences(10), vocab_size=260, unit="byte")
    data = build(tmp_path, ["regen"], ["wind!!"], target_tokenizer=tokenizer)
    assert (data[0]["target"][-1], data.pad_ids, data.eos_ids) == (0, (0, 0), (2, None))
    assert texts_of(data) == [("regen", "wind!!")]


def test_the_command_points_out_targets_without_an_eos(tmp_path, cli):
    files = write(tmp_path / "a", ["a"]), write(tmp_path / "b", ["b"])
    assert "no EOS" in cli("build", "pairs", *files, "-o", tmp_path / "bytes", "--target-tokenizer", "bytes").err
    assert "EOS" not in cli("build", "pairs", *files, "-o", tmp_path / "words").err


def test_a_hugging_face_tokenizer_keeps_the_tokens_that_it_puts_around_a_text(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    theirs = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "<unk>": 2, "a": 3, "b": 4}, unk_token="<unk>"))
    theirs.pre_tokenizer = pre_tokenizers.Whitespace()
    theirs.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    with pytest.warns(UserWarning, match="1 unknown source token "):
        data = build(tmp_path, ["a b c a b"], ["x"], source_tokenizer=theirs)
    assert ids_of(data) == [theirs.encode("a b c a b").ids]
    assert batches(data, sb.Padded(4, overlong="truncate"))[0]["source"].tolist() == [[0, 3, 4, 1]]
    with pytest.raises(ValueError, match="dropout on the source needs its text and merges"):
        sb.Pairs(data.path, dropout=(0.1, 0))


@pytest.mark.parametrize("dialect", ["plain", "sltunet"])
@pytest.mark.parametrize("segmented", [False, True])
def test_codes_with_a_vocabulary_give_subword_nmts_pieces(tmp_path, dialect, segmented):
    lines = sentences(30)
    pieces = list(map(segmenter().process_line, lines))
    written = pieces if segmented or dialect == "sltunet" else [line.replace(" ", "\xa0", 1) for line in lines]
    source = [f"-1 {line}" for line in written] if dialect == "sltunet" else written
    data = build(tmp_path, source, written, dialect=dialect, **with_codes(tmp_path, every_piece()))
    assert [" ".join(data.source_vocab[i] for i in ids[:-1]) for ids in ids_of(data)] == pieces
    assert texts_of(data) == list(zip(lines, lines, strict=True))


def test_in_sltunets_dialect_the_files_segmentation_stands(tmp_path):
    data = build(
        tmp_path, ["-1 <aug> i@@ m"], ["im"], dialect="sltunet", **with_codes(tmp_path, ["<aug>", *every_piece()])
    )
    assert [data.source_vocab[i] for i in data[0]["source"]] == ["<aug>", "i@@", "m", "<eos>"]


def test_a_tokenizer_gets_the_words_of_a_segmented_file_and_leaves_the_tag_alone(tmp_path, tokenizer):
    data = build(tmp_path, ["-1 <aug> mor@@ gen"], ["x"], dialect="sltunet", source_tokenizer=tokenizer)
    assert texts_of(data)[0][0] == "<aug> morgen"
    drawn = batches(sb.Pairs(data.path, dropout=(1, 0)), sb.Padded(64))[0]["source"][0]
    assert np.array_equal(drawn[:-1], [*tokenizer.encode("<aug>"), *tokenizer.encode(" morgen", dropout=1.0)])
