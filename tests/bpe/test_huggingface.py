import json
import warnings
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.bpe.errors import UnsupportedTokenizerError
from snugbatch.bpe.splitting.patterns import PUBLISHED_SPLITS
from snugbatch.core import limits
from snugbatch.core.problems import DataWarning
from tests.bpe.samples import KINDS, assert_same_ids, corpus, document_of, load_text, reference, texts, trained
from tests.hub import tokenizer_folder

RELEASED = Path(__file__).parent.parent / "fixtures" / "tokenizer"
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}


def changed(edit, kind=("gpt2", "byte")):
    document = document_of(trained(*kind))
    edit(document)
    return document


def from_document(document):
    return sb.Tokenizer.from_json(json.dumps(document))


def split_at(pattern, behavior="Isolated"):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def added(content, id_, **flags):
    unset = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": id_, "content": content, **unset, **flags}


@cache
def saved_and_loaded(kind):
    document = document_of(trained(*kind))
    return from_document(document), reference(document)


@given(texts)
def test_what_we_save_gives_the_same_ids_and_text_in_hugging_face(text):
    for kind in KINDS:
        loaded, theirs = saved_and_loaded(kind)
        assert_same_ids(trained(*kind), theirs, text)
        assert_same_ids(loaded, theirs, text)
        assert theirs.decode(loaded.encode(text).tolist()) == text


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_loads_as_it_was_saved(tmp_path, kind):
    trained(*kind).save(tmp_path)
    loaded = sb.Tokenizer.load(tmp_path)
    assert (loaded.to_json(), loaded.eos_id, loaded.pad_id) == (trained(*kind).to_json(), 0, 1)


def test_a_released_file_keeps_its_ids():
    tokenizer = sb.Tokenizer.load(RELEASED / "tokenizer.json")
    theirs = tokenizers.Tokenizer.from_file(str(RELEASED / "tokenizer.json"))
    for case in json.loads((RELEASED / "ids.json").read_text("utf-8")):
        assert (
            tokenizer.encode(case["text"], allow_special=True).tolist()
            == theirs.encode(case["text"]).ids
            == case["ids"]
        )
        assert tokenizer.encode(case["text"], dropout=0.3, seed=7).tolist() == case["ids_with_dropout"]
        assert tokenizer.decode(case["ids"]) == case["text"]


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "FacebookAI/roberta-base", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_published_tokenizers(name):
    path = tokenizer_folder(name) / "tokenizer.json"
    ours, theirs = sb.Tokenizer.load(path, bare=True), tokenizers.Tokenizer.from_file(str(path))
    text = "\n".join(corpus(60)) + "  <mask> x\u3000<mask><|endoftext|>  1 \t22  \U00011de0a<|im_end|>\n\n "
    assert_same_ids(ours, theirs, text)
    assert_same_ids(ours, tokenizers.Tokenizer.from_str(ours.to_json()), text)
    assert ours.vocab_size == theirs.get_vocab_size()
    assert ours.decode([ours.eos_id]) in ("<|endoftext|>", "</s>", "<|im_end|>")


@pytest.mark.parametrize("pattern", PUBLISHED_SPLITS.values(), ids=PUBLISHED_SPLITS)
def test_a_files_own_split_and_whole_words(pattern):
    document = document_of(trained("none", "byte"))
    document["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split_at(pattern), BYTE_LEVEL]}
    document["model"]["ignore_merges"] = True
    document["model"]["vocab"]["Ġunmerged"] = trained("none", "byte").vocab_size
    ours = from_document(document)
    assert len(ours.encode(" unmerged")) == 1
    assert_same_ids(ours, reference(document), "\n ".join(corpus(40)) + " unmerged unmergedly IT'ſ 12345 \n ")


@given(st.data())
def test_merges_in_any_order_and_repeated(data):
    names = ["a", "b", "ab", "ba", "aa", "aba", "aab", "aaa", "abab", "aaaa"]
    pairs = [[left, right] for left in names for right in names if left + right in names]
    merges = data.draw(st.lists(st.sampled_from(pairs), max_size=25))
    document = {"model": {"type": "BPE", "vocab": {name: id_ for id_, name in enumerate(names)}, "merges": merges}}
    assert_same_ids(from_document(document), reference(document), data.draw(st.text("ab", max_size=40)))


@given(st.data())
def test_added_tokens_match_by_the_same_rules(data):
    flags = st.fixed_dictionaries(dict.fromkeys(["lstrip", "rstrip", "normalized", "special"], st.booleans()))
    contents = data.draw(st.lists(st.sampled_from(["QQ", "QQQ", "QX", "XQ X", "ǅ"]), unique=True))
    document = document_of(trained("gpt2", "byte"))
    first = len(document["model"]["vocab"])
    document["added_tokens"] += [added(content, id_, **data.draw(flags)) for id_, content in enumerate(contents, first)]
    ours = from_document(document)
    lines = data.draw(st.lists(st.text("QQX \u3000ǅ", max_size=15), max_size=3))
    for theirs in (reference(document), reference(document_of(ours))):
        for line in lines:
            assert_same_ids(ours, theirs, line)
    rows = ours.encode_batch(lines, allow_special=True)
    assert [row.tolist() for row in rows] == [ours.encode(line, allow_special=True).tolist() for line in lines]


def test_characters_without_a_token_are_unknown_or_left_out_with_a_warning():
    model = {"type": "BPE", "vocab": {"?": 0, "a": 1, "aa": 2}, "merges": ["a a"]}
    with_unknown = {"model": model | {"unk_token": "?"}}
    assert_same_ids(from_document(with_unknown), reference(with_unknown), "aéaa汉汉")
    with pytest.warns(DataWarning, match="no token for some of this text"):
        assert_same_ids(from_document({"model": model}), reference({"model": model}), "aéa")


def test_a_models_folder_names_its_closing_token(tmp_path):
    trained().save(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "<pad>"}, "pad_token": "absent"}')
    assert (sb.Tokenizer.load(tmp_path).eos_id, sb.Tokenizer.load(tmp_path).pad_id) == (1, 1)


@pytest.mark.parametrize(
    ("edit", "feature"),
    [
        (lambda d: d.update(normalizer={"type": "Sequence", "normalizers": [{"type": "NFD"}]}), "the normalizer 'NFD'"),
        (lambda d: d.update(pre_tokenizer={"type": "Metaspace"}), "the pre_tokenizer 'Metaspace'"),
        (lambda d: d.update(pre_tokenizer=split_at(r"\w+|\W")), "the split pattern"),
        (lambda d: d.update(pre_tokenizer=split_at(r"[\s\S]", "MergedWithNext")), "behavior 'MergedWithNext'"),
        (lambda d: d["pre_tokenizer"].update(type="Whitespace"), "Whitespace"),
        (lambda d: d.update(decoder={"type": "Replace"}), "the decoder 'Replace'"),
        (lambda d: d.update(post_processor={"type": "BertProcessing"}), "post_processor 'BertProcessing'.*bare=True"),
        (lambda d: d.update(truncation={"max_length": 5}), "truncation.*bare=True"),
        (lambda d: d.update(padding={"pad_id": 0}), "padding"),
        (lambda d: d["model"].update(type="WordPiece"), "the model type 'WordPiece'"),
        (lambda d: d["model"].update(dropout=0.1), "dropout"),
        (lambda d: d["model"].update(continuing_subword_prefix="##"), "continuing_subword_prefix"),
        (lambda d: d["model"].update(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        (lambda d: d["model"]["snugbatch"].update(version=2), "version 2 of snugbatch's format; upgrade"),
        (lambda d: d["added_tokens"][0].update(single_word=True), "single_word"),
        (lambda d: d["added_tokens"].append(added("<far>", 9000)), "the id 9000 for the added token '<far>'"),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(tmp_path, edit, feature):
    with pytest.raises(UnsupportedTokenizerError, match=f"t.json: snugbatch's encoder does not implement .*{feature}"):
        load_text(tmp_path, "t.json", json.dumps(changed(edit)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: d["model"]["merges"].insert(3, ["t", "Q!"]), r"merges\[3\], \['t', 'Q!'\], needs the token 'Q!'"),
        (lambda d: d["model"]["merges"].insert(0, "Q Z"), r"merges\[0\].* needs the token 'QZ'"),
        (lambda d: d["model"]["merges"].insert(0, ["", "a"]), r"merges\[0\] must be two tokens"),
        (lambda d: d["model"]["merges"].insert(0, [1, 2]), r"merges\[0\] must be two tokens"),
        (lambda d: d["model"]["vocab"].update(again=7), "'&' and 'again' both have the id 7"),
        (lambda d: d["model"]["vocab"].update(far=10**12), "'far' has the id 1000000000000, but ids are whole numbers"),
        (lambda d: d["model"]["vocab"].update(half=1.5), "'half' has the id 1.5"),
        (lambda d: d["model"]["vocab"].update({"\ud800": 900}), "has a lone surrogate"),
        (lambda d: d["model"].pop("vocab"), "model.vocab must be an object, not None"),
        (
            lambda d: d["added_tokens"].append(added("<new>", 7)),
            r"added_tokens\[2\]: '&' and '<new>' both have the id 7",
        ),
        (lambda d: d["added_tokens"].append(5), r"added_tokens\[2\] must be an object"),
        (lambda d: d.pop("model"), "this JSON is no tokenizer"),
    ],
)
def test_a_malformed_file_is_refused_with_the_place(tmp_path, edit, message):
    with pytest.raises(sb.DataError, match=f"t.json: .*{message}") as refusal:
        load_text(tmp_path, "t.json", json.dumps(changed(edit)))
    assert not isinstance(refusal.value, UnsupportedTokenizerError)


def test_cut_off_empty_deep_and_huge_files_are_refused(tmp_path, monkeypatch):
    whole = json.dumps(document_of(trained()), indent=1)
    for content, message in [(whole[:3000], r"t:\d+: .*cut off"), ("", "is empty"), ("[" * 9999, "nested deeper")]:
        with pytest.raises(sb.DataError, match=message):
            load_text(tmp_path, "t", content)
    monkeypatch.setattr(limits, "MAX_TOKENIZER_BYTES", 1000)
    with pytest.raises(sb.DataError, match="larger than the limit"):
        load_text(tmp_path, "t", whole)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor(tmp_path, encoding):
    content = json.dumps(document_of(trained()), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    with warnings.catch_warnings(action="error"):
        assert load_text(tmp_path, "T.JSON", content.encode(encoding)).to_json() == trained().to_json()
