"""Pairs of texts, string labels and tags, against the tokenizers' own."""

from functools import cache

import pytest
from transformers import AutoTokenizer

import snugbatch as sb
from tests.hub import tokenizer_folder
from tests.tokens.twins import write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:.*Hugging Face's runs this tokenizer")

BERT, ROBERTA = "google-bert/bert-base-cased", "FacebookAI/roberta-base"
WORDS = ["Snugly", "the", "naïve", "Zürichers", "don't", "pack", "3.14", ",", "batches"]


@cache
def tokenizer(name, **options):
    return AutoTokenizer.from_pretrained(tokenizer_folder(name), **options)


def one_batch(data, longest=None):
    limit = {"max_length": longest, "overlong": "truncate"} if longest else {}
    [batch] = sb.Loader(data, sb.Padded(batch_size=len(data), sort=False, **limit), shuffle=False, workers=0)
    return batch


@pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")
@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_pairs_are_the_tokenizers_at_any_length(name, tmp_path):
    pairs = [(" ".join(WORDS[:first]), " ".join(WORDS[-second:])) for first in range(1, 9) for second in range(1, 9)]
    records = [{"a": first, "b": second, "label": 0} for first, second in pairs]
    sb.Tokens.build(records, tmp_path, tokenizer=tokenizer(name), field=("a", "b"), keep=["label"])
    data = sb.Tokens(tmp_path, labels="label")
    for longest in (None, 6, 9, 12, 17):
        batch = one_batch(data, longest)
        expected = tokenizer(name)(
            *map(list, zip(*pairs, strict=True)), padding=True, truncation=True, max_length=longest
        )
        assert {key: batch[key].tolist() for key in batch.keys() - {"labels"}} == dict(expected)
    mixed = one_batch(sb.Mix([data.select([9]), data.select([63])], by="samples"), 12)
    assert mixed.keys() == batch.keys()
    with pytest.raises(ValueError, match="cannot be split, and takes at least"):
        one_batch(data, 4)


@pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")
@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_a_tag_goes_to_its_words_first_token(name, tmp_path):
    records = [{"tokens": WORDS[start:], "ner": ["ABC"[len(word) % 3] for word in WORDS[start:]]} for start in range(9)]
    data = sb.Tokens.build(
        write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "store", tokenizer=tokenizer(name), tags="ner"
    )
    assert data.classes == ["A", "B", "C"]
    spaced = tokenizer(name, add_prefix_space=True) if name == ROBERTA else tokenizer(name)
    for longest in (7, None):
        batch, words = one_batch(data, longest), [record["tokens"] for record in records]
        expected = spaced(words, is_split_into_words=True, padding=True, truncation=True, max_length=longest)
        assert batch["input_ids"].tolist() == expected.input_ids
        for row, record in enumerate(records):
            owners = expected.word_ids(row)
            starts = [None if word == before else word for word, before in zip(owners, [None, *owners], strict=False)]
            tags = [-100 if word is None else "ABC".index(record["ner"][word]) for word in starts]
            assert batch["labels"][row].tolist() == tags
    assert data[0]["labels"].tolist() == batch["labels"][0].tolist()


def test_a_closing_token_gets_no_kept_tag(tmp_path):
    sb.Tokens.build([{"tokens": [5, 6, 7], "tags": [1, 2, 3, 0]}], tmp_path, eos=9, keep={"tags": sb.fields.Text()})
    batch = one_batch(sb.Tokens(tmp_path, labels="tags"), 3)
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([[5, 6, 9]], [[1, 2, -100]])


@pytest.mark.parametrize(
    ("record", "options", "words"),
    [
        ({"tokens": ["a", "b"], "ner": [0]}, {"tags": "ner"}, r"<records>:1.*the tags are \[0\], for 2 words"),
        ({"tokens": ["a", "b"], "ner": [0, "O"]}, {"tags": "ner"}, "the tag 0 is a number among strings"),
        ({"tokens": ["a"], "ner": [-1]}, {"tags": "ner"}, "a tag is -1"),
        ({"tokens": "a b", "ner": [0, 0]}, {"tags": "ner"}, "must be a list of strings"),
        ({"a": "x"}, {"field": ("a", "b")}, "the field 'b' is missing"),
        ({"a": "x", "b": "y"}, {"field": ("a", "b"), "tokenizer": "bytes"}, "a tokenizer that parts them"),
    ],
)
def test_bad_input_is_named(record, options, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        sb.Tokens.build([record], tmp_path, **{"tokenizer": tokenizer(ROBERTA), **options})


def test_string_labels_are_numbered_in_order_or_as_in_like(tmp_path):
    def records(*labels):
        return [{"text": f"A {label}", "label": label, "topic": label} for label in labels]

    train = sb.Tokens.build(records("pos", "neg", "mid"), tmp_path / "a", tokenizer="bytes", keep=["label", "topic"])
    data = sb.Tokens(train.path, labels="label")
    assert (data.select([0]).classes, one_batch(data)["labels"].tolist()) == (["mid", "neg", "pos"], [2, 1, 0])
    test = sb.Tokens(sb.Tokens.build(records("pos"), tmp_path / "b", like=train).path, labels="label")
    assert (test.classes, one_batch(test)["labels"].tolist()) == (data.classes, [2])
    with pytest.raises(sb.DataError, match=r"<records>:2.*'label' has 'odd', but like knows only"):
        sb.Tokens.build(records("pos", "odd"), tmp_path / "c", like=train)

    other = sb.Tokens.build([{**records("pos")[0], "topic": "odd"}], tmp_path / "d", like=train)
    with pytest.raises(sb.DataError, match="'topic' has 'odd', but like knows only"):
        sb.Tokens(other.path, labels="topic")
    apart = sb.Tokens.build(records("pos"), tmp_path / "e", tokenizer="bytes", keep=["label", "topic"])
    with pytest.raises(ValueError, match="classes"):
        sb.Mix([data, sb.Tokens(apart.path, labels="label")])


def test_like_lends_tags_pairs_and_the_default_eos(tmp_path):
    options = {"tokenizer": tokenizer(ROBERTA)}
    train = sb.Tokens.build([{"tokens": ["a", "b"], "ner": ["O", "B"]}], tmp_path / "a", tags="ner", **options)
    assert sb.Tokens.build([{"tokens": ["a"], "ner": ["O"]}], tmp_path / "b", like=train)[0]["labels"][1] == 1
    with pytest.raises(sb.DataError, match="'I', but like knows only"):
        sb.Tokens.build([{"tokens": ["a"], "ner": ["I"]}], tmp_path / "c", like=train)
    own = sb.Tokenizer.train(texts=["ab"], vocab_size=258, unit="byte", special=["</s>"])
    for record, given in (({"a": "x", "b": "y"}, {**options, "field": ("a", "b")}), ("x", {"tokenizer": own})):
        first = sb.Tokens.build([record], tmp_path / "d", overwrite=True, **given)
        assert sb.Tokens.build([record], tmp_path / "e", like=first, overwrite=True).describe(0) == first.describe(0)
