"""Builds with each sort of tokenizer give that tokenizer's own ids."""

import pickle

import pytest
import tokenizers
from transformers import AutoTokenizer, ByT5Tokenizer

import snugbatch as sb
from tests.hub import tokenizer_folder
from tests.tokens.twins import ids_of

TEXTS = ["Hello, world!  It's 2024.", "పుస్తకం किताब 書", "a <|endoftext|> b </s> [SEP]\n\n c"]
RECORDS = [{"text": text} for text in TEXTS]


def test_a_tokenizer_is_kept_in_the_store(tmp_path):
    tokenizer = sb.Tokenizer.train(texts=TEXTS, vocab_size=330, special=["<|endoftext|>", "<pad>"])
    data = sb.Tokens.build(RECORDS, tmp_path / "store", tokenizer=tokenizer, eos=True)
    assert ids_of(data) == [[*tokenizer.encode(text), tokenizer.eos_id] for text in TEXTS]
    data = pickle.loads(pickle.dumps(sb.open_store(tmp_path / "store")))
    assert data.decode(data[1]["tokens"]) == TEXTS[1] + "<|endoftext|>"
    assert data.tokenizer.to_json() == tokenizer.to_json()
    assert data.pad_id == tokenizer.pad_id != tokenizer.eos_id
    special = sb.Tokens.build(RECORDS, tmp_path / "special", tokenizer=tokenizer, allow_special=True)
    assert tokenizer.eos_id in ids_of(special)[2]


def test_a_tokenizer_retrained_under_the_same_name_is_noticed(tmp_path):
    (tmp_path / "a.txt").write_text(TEXTS[0])
    sb.Tokenizer.train(texts=TEXTS, vocab_size=330).save(tmp_path / "t.json")
    sb.Tokens.build(tmp_path / "a.txt", tmp_path / "store", tokenizer=tmp_path / "t.json")
    sb.Tokenizer.train(texts=TEXTS, vocab_size=320).save(tmp_path / "t.json")
    with pytest.raises(sb.DataError, match="tokenizer changed"):
        sb.Tokens.build(tmp_path / "a.txt", tmp_path / "store", tokenizer=tmp_path / "t.json")


@pytest.mark.parametrize(
    ("name", "ours"),
    [("openai-community/gpt2", True), ("google-t5/t5-small", False), ("google-bert/bert-base-cased", False)],
)
def test_published_tokenizers_by_name(tmp_path, name, ours):
    reference = AutoTokenizer.from_pretrained(tokenizer_folder(name))
    data = sb.Tokens.build(RECORDS, tmp_path / "store", tokenizer=name)
    ending = [reference.eos_token_id] if "gpt2" in name else []  # The others add their own.
    assert ids_of(data) == [ids + ending for ids in reference(TEXTS, split_special_tokens=True).input_ids]
    assert isinstance(data.tokenizer, sb.Tokenizer) == ours
    assert "Hello" in data.describe(0)["text"]
    bare = sb.Tokens.build(
        RECORDS, tmp_path / "bare", tokenizer=reference, add_special_tokens=False, allow_special=True, eos=False
    )
    assert ids_of(bare) == reference(TEXTS, add_special_tokens=False).input_ids


def test_text_ends_in_one_eos_unless_told_otherwise(tmp_path):
    tokenizer = sb.Tokenizer.train(texts=["ab"], vocab_size=258, unit="byte", special=["</s>"])
    records = ["x", "x</s>", {"prompt": "x", "completion": "y"}, {"prompt": "x", "completion": "y</s>\n"}, [5]]

    def endings(tokenizer=tokenizer, **options):
        data = sb.Tokens.build(records, tmp_path, tokenizer=tokenizer, allow_special=True, overwrite=True, **options)
        return [ids.count(data.summary()["eos_id"]) for ids in ids_of(data)]

    assert endings() == [1, 1, 1, 1, 0]
    with pytest.warns(sb.DataWarning, match="no stop token"):
        assert endings(eos=False) == [0, 1, 0, 1, 0]
        assert endings("bytes") == [0] * 5
    fields = {"labels": sb.fields.Text(tokenizer=tokenizer)}
    assert len(sb.Records.build([{"labels": "x"}], tmp_path / "records", fields=fields)[0]["labels"]) == 1


def test_text_that_is_marked_up_is_refused_and_then_gets_no_second_bos(tmp_path):
    reference = AutoTokenizer.from_pretrained(tokenizer_folder("FacebookAI/roberta-base"))
    with pytest.raises(sb.DataError, match=r"most texts spell a special token, first '<s>'.*allow_special=True"):
        sb.Tokens.build(["<s>Hello"] * 10 + ["Hello"], tmp_path, tokenizer=reference)
    data = sb.Tokens.build(["<s>Hello", "Hello"], tmp_path, tokenizer=reference, allow_special=True)
    assert ids_of(data) == [reference("Hello").input_ids] * 2


def test_a_file_that_our_encoder_refuses_is_run_by_hugging_faces_without_its_truncation(tmp_path):
    reference = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
    reference.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    reference.train_from_iterator(
        TEXTS, tokenizers.trainers.WordPieceTrainer(special_tokens=["[UNK]", "[BOS]", "[END]"], show_progress=False)
    )
    specials = [("[BOS]", 1), ("[END]", 2)]
    reference.post_processor = tokenizers.processors.TemplateProcessing("[BOS] $A [END]", special_tokens=specials)
    expected = [encoding.ids for encoding in reference.encode_batch(TEXTS)]
    reference.enable_truncation(3)
    reference.save(str(tmp_path / "t.json"))
    for number, given in enumerate([tmp_path / "t.json", reference]):
        assert ids_of(sb.Tokens.build(RECORDS, tmp_path / f"store{number}", tokenizer=given, eos="[END]")) == expected


def test_truncation_keeps_the_closing_token_of_a_tokenizer_without_an_eos(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[CLS]": 5, "[SEP]": 6, "a": 7}, unk_token="a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 6), ("[CLS]", 5))
    data = sb.Tokens.build([{"text": "a a a"}], tmp_path / "store", tokenizer=backend)
    assert sb.Loader(data, sb.Packed(3, overlong="truncate"))[0]["input_ids"].tolist() == [[5, 7, 6]]
    assert data.pad_id == 0


def test_a_tokenizer_written_in_python(tmp_path):
    reference = ByT5Tokenizer()
    data = sb.Tokens.build(RECORDS[:2], tmp_path / "store", tokenizer=reference)
    assert ids_of(data) == reference(TEXTS[:2]).input_ids
    assert data.decode(data[0]["tokens"]) == TEXTS[0] + "</s>"
