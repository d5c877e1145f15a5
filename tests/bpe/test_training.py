import gzip
import json
import random
from collections import Counter
from functools import partial

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.bpe.spans import spans_of_texts
from snugbatch.bpe.splitting.patterns import SPLITS
from snugbatch.bpe.training import corpus as corpus_module
from snugbatch.bpe.training import counting
from snugbatch.core.problems import DataWarning
from tests.bpe import twins
from tests.bpe.samples import KINDS, assert_same_ids, corpus, document_of, merges_of, pieces, reference, train, trained

TELUGU = ["తెలుగు పుస్తకం చదువుతున్నాను", "పుస్తకం బాగుంది తెలుగు భాష"] * 5


@given(st.lists(st.text("abc", min_size=1, max_size=25), min_size=1), st.integers(1, 3), st.none() | st.integers(1, 5))
def test_training_agrees_with_its_twin(words, min_frequency, longest):
    size = 256 + len(set("".join(words))) + 25
    tokenizer = train(words, vocab_size=size, min_frequency=min_frequency, max_token_length=longest)
    assert merges_of(tokenizer) == twins.learn(words, 25, min_frequency, longest)


def trained_by_hugging_face(ours, lines, unit):
    theirs = reference(document_of(ours))
    if unit == "byte":
        options = {"initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    else:
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    theirs.train_from_iterator(
        lines, tokenizers.trainers.BpeTrainer(vocab_size=ours.vocab_size, show_progress=False, **options)
    )
    return json.loads(theirs.to_str())["model"]


@pytest.mark.parametrize(("split", "unit"), KINDS)
def test_merges_and_ids_are_those_of_hugging_face(split, unit):
    lines = [line.replace("<0x41>", "\n ") for line in corpus()]
    ours = train(lines, split=split, unit=unit, vocab_size=700)
    model, expected = document_of(ours)["model"], trained_by_hugging_face(ours, lines, unit)
    assert (model["merges"], model["vocab"]) == (expected["merges"], expected["vocab"])


def test_more_pairs_than_the_first_tables_hold():
    draw = random.Random(0)
    lines = ["".join(chr(0x4E00 + draw.randrange(600)) for _ in range(500)) for _ in range(200)]
    ours = train(lines, vocab_size=1500)
    assert document_of(ours)["model"]["merges"] == trained_by_hugging_face(ours, lines, "char")["merges"]


def test_counting_agrees_with_a_counter_while_its_table_grows(monkeypatch):
    monkeypatch.setattr(counting, "_FIRST_SLOTS", 4)
    lines = [line.replace("e ", "e") for line in corpus()]
    first, second = counting.Counter(), counting.Counter()
    first.add_text(SPLITS["spaces"], *spans_of_texts(lines[:100]))
    second.add_text(SPLITS["spaces"], *spans_of_texts(lines[100:]))
    first.add_words(second.words())
    texts, counts = first.words()
    expected = Counter(word for line in lines for word in twins.split(SPLITS["spaces"], line))
    assert sorted(zip((text.tobytes().decode() for text in texts), counts, strict=True)) == sorted(expected.items())


def test_it_stops_and_says_so_when_no_pair_is_left():
    with pytest.warns(DataWarning, match="no pair is left after 2 merges, so training stopped at 261 ids, not 1,000"):
        assert sb.Tokenizer.train(texts=["abc"], vocab_size=1000).vocab_size == 261


def test_no_token_spells_a_special_token_or_a_bytes_name():
    tokenizer = train(["<eos>", "<0x41>", "<0xff>"] * 9, split="spaces", special=["<eos>"])
    for text in ("<eos>", "<0x41>", "<0xff>"):
        ids = tokenizer.encode(text).tolist()
        assert len(ids) == 2
        assert reference(document_of(tokenizer)).decode(ids) == text


def test_every_kind_of_input_gives_the_same_tokenizer(tmp_path):
    lines = corpus(40)
    pairs = list(zip(lines[::2], lines[1::2], strict=True))
    files = {
        "windows.txt": "\r\n\r\n".join(lines).encode("utf-16"),
        "packed.txt.gz": gzip.compress("\n".join(lines).encode()),
        "texts.jsonl": [{"text": line} for line in lines],
        "answers.jsonl": [{"prompt": a, "completion": b} for a, b in pairs],
        "chats.jsonl": [{"messages": [{"role": "user", "content": line} for line in pair]} for pair in pairs],
    }
    expected = train(lines).to_json()
    for name, content in files.items():
        (tmp_path / name).write_bytes(
            content if isinstance(content, bytes) else "\n".join(map(json.dumps, content)).encode()
        )
        assert train(None, files=tmp_path / name).to_json() == expected
    assert train(None, files=tmp_path).to_json() == expected
    assert train(({"body": line} for line in lines), field="body").to_json() == expected


def test_workers_count_the_same_and_name_the_same_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "_BYTES_BEFORE_WORKERS", 1)
    monkeypatch.setattr(corpus_module, "Reading", partial(corpus_module.Reading, shard_bytes=3000))
    (tmp_path / "a.txt").write_bytes("\n".join(corpus()).encode() + b"\ncaf\xe9\n")
    with pytest.warns(DataWarning, match="a.txt:301: warning: .*0xE9"):
        tokenizer = train(None, files=tmp_path / "a.txt", jobs=2, skip_bad=True, special=["<eos>", "<pad>"])
    assert tokenizer.to_json() == trained().to_json()


def test_all_bad_records_are_named_at_once(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"good\nbad \xff\ngood\n\xe9\n")
    with pytest.raises(sb.DataError, match="skip_bad=True") as refusal:
        train(["good", "\ud800", 5], files=tmp_path / "a.txt")
    places = [(problem.file, problem.line) for problem in refusal.value.problems]
    assert places == [("a.txt", 2), ("a.txt", 4), ("<records>", 2), ("<records>", 3)]


@pytest.mark.parametrize(("split", "unit"), [("gpt2", "byte"), ("words", "char"), ("none", "char")])
def test_a_base_keeps_its_ids(split, unit):
    english = [line for line in corpus(900) if line.isascii()]
    base = train(english, split=split, unit=unit, special=["<eos>"], vocab_size=330)
    extended = train(TELUGU, base=base, special=["<eos>", "<pad>"], vocab_size=base.vocab_size + 120)
    assert document_of(base)["model"]["vocab"].items() <= document_of(extended)["model"]["vocab"].items()
    assert (extended.eos_id, extended.pad_id) == (0, base.vocab_size)
    assert extended.encode_batch(english).values.tolist() == base.encode_batch(english).values.tolist()
    assert len(extended.encode(TELUGU[0])) <= 3
    assert_same_ids(extended, reference(document_of(extended)), f"{TELUGU[1]}<pad> {english[0]} é")


def test_extending_goes_on_where_training_stopped():
    half = train(corpus(), vocab_size=400, special=["<eos>", "<pad>"])
    assert train(corpus(), base=half).to_json() == trained().to_json()


def test_a_base_may_keep_gpt2s_split():
    extended = train(TELUGU, base=trained("gpt2", "byte"), split="gpt2", vocab_size=600)
    assert pieces(extended, extended.encode("తెలుగు")) == list("తెలుగు")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"vocab_size": 100}, ValueError, "vocab_size is 100, but the alphabet.* at least 256 ids"),
        ({"vocab_size": 258}, ValueError, "vocab_size is 258, but the alphabet takes 259 ids, 3 of them for the char"),
        ({"vocab_size": 10**9}, ValueError, "vocab_size must be at most 2,000,000"),
        ({"split": "word"}, ValueError, "split must be one of 'words', 'spaces', 'gpt2', 'none', not 'word'"),
        ({"unit": "bytes"}, ValueError, "unit must be one of"),
        ({"special": "<eos>"}, TypeError, r"a list of tokens, such as \['<eos>'\]"),
        ({"special": ["a"]}, ValueError, "'a' could not be told from an ordinary one"),
        ({"special": ["<0x0A>"]}, ValueError, "could not be told from an ordinary one"),
        ({"texts": None}, ValueError, "give files or texts"),
        ({"texts": ["", ""]}, sb.DataError, "no text to train on"),
        ({"engine": "spark"}, ValueError, "engine must be one of"),
    ],
)
def test_bad_options_are_explained(options, error, message):
    with pytest.raises(error, match=message):
        train(**{"texts": ["abc"], **options})


def test_a_base_that_does_not_fit_is_explained():
    with pytest.raises(ValueError, match=f"base's {trained().vocab_size} ids"):
        train(["abc"], base=trained(), vocab_size=300)
    with pytest.raises(ValueError, match='unit="byte" does not fit'):
        train(["abc"], base=trained(), unit="byte")
