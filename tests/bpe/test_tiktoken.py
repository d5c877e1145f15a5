import base64
import json
from functools import cache

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.bpe.errors import UnsupportedTokenizerError
from snugbatch.bpe.formats import tiktoken as tiktoken_format
from snugbatch.bpe.splitting.patterns import SPLITS
from tests.bpe.samples import assert_same_ids, corpus, document_of, load_text, reference, texts, trained
from tests.hub import tokenizer_folder

BYTES = [bytes([byte]) for byte in range(256)]
# As tiktoken has it.
CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)


def ranks_file(tokens):
    return "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))


def encoding_of(ranks, pat_str, special_tokens=None):
    tokens = {base64.b64decode(token): int(rank) for token, rank in map(str.split, ranks.splitlines())}
    return tiktoken.Encoding("test", pat_str=pat_str, mergeable_ranks=tokens, special_tokens=special_tokens or {})


def saved_encoding(path):
    return encoding_of(path.read_text(), **json.loads(path.with_name(path.name + ".json").read_text()))


@pytest.mark.parametrize("split", SPLITS)
def test_what_we_save_gives_the_same_ids_in_tiktoken_and_loads_again(tmp_path, split):
    ours, text = trained(split, "byte"), "\n".join(corpus(50, seed=3))
    ours.save(tmp_path / "t.tiktoken", "tiktoken")
    theirs = saved_encoding(tmp_path / "t.tiktoken")
    assert theirs.encode_ordinary(text) == ours.encode(text).tolist()
    assert theirs.encode(text, allowed_special="all") == ours.encode(text, allow_special=True).tolist()
    assert sb.Tokenizer.load(tmp_path / "t.tiktoken").to_json() == ours.to_json()


def test_gpt2_goes_to_tiktoken_and_back(tmp_path):
    gpt2, text = sb.Tokenizer.load(tokenizer_folder("openai-community/gpt2")), "\n".join(corpus())
    gpt2.save(tmp_path / "r50k.tiktoken", "tiktoken")
    assert saved_encoding(tmp_path / "r50k.tiktoken").encode_ordinary(text) == gpt2.encode(text).tolist()
    (tmp_path / "r50k.tiktoken.json").unlink()
    loaded = sb.Tokenizer.load(tmp_path / "r50k.tiktoken", special={"<|endoftext|>": 50256})
    assert document_of(loaded)["model"] == document_of(gpt2)["model"]


@given(st.lists(st.text("ab", min_size=2, max_size=5), unique=True, max_size=20), st.text("ab ", max_size=40))
def test_any_ranks_give_tiktokens_ids(tokens, text):
    """Among them are tokens that no merge leads to, and tokens that outrank their own parts."""
    ranks = ranks_file([*map(str.encode, tokens), *BYTES])
    ours = sb.Tokenizer(tiktoken_format.read(ranks, SPLITS["gpt2"], {}))
    text = "\n".join([text, *tokens])
    assert ours.encode(text).tolist() == encoding_of(ranks, SPLITS["gpt2"]).encode_ordinary(text)
    assert_same_ids(ours, reference(document_of(ours)), text)
    assert tiktoken_format.write(ours._model)[0] == ranks


@cache
def with_cl100ks_split():
    ranks = ranks_file([*BYTES, *(b"  ", b"\n ", b" \n", b"12", b"34", b"'L", b".\n", b"(s", b"\n\n", b"e'")])
    return ranks, encoding_of(ranks, CL100K)


def test_a_file_needs_its_split_named_unless_gpt2s_fits(tmp_path):
    ranks, theirs = with_cl100ks_split()
    with pytest.raises(UnsupportedTokenizerError, match=r"not GPT-2's, which would cut '\.\\n'.*split=.*cl100k"):
        load_text(tmp_path, "base.tiktoken", ranks)
    ours = load_text(tmp_path, "tokenizer.model", ranks.replace("\n", "\r\n\r\n").encode("utf-8-sig"), split="cl100k")

    @given(texts)
    def agree(text):
        assert ours.encode(text).tolist() == theirs.encode_ordinary(text)

    agree()


def test_what_tiktoken_would_encode_differently_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match=r"would change the encoding: .*unit=\"byte\""):
        trained().save(tmp_path / "t", "tiktoken")
    document = document_of(trained("gpt2", "byte"))
    document["model"]["merges"].reverse()
    with pytest.raises(ValueError, match="merges in the order of the ids"):
        sb.Tokenizer.from_json(json.dumps(document)).save(tmp_path / "t", "tiktoken")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("YWI=", ":257: a line must be a token in base64 and its rank, not 'YWI='"),
        ("Y*I= 256", ":257: a line must be a token in base64"),
        ("YWI= 97", ":257: b'a' and b'ab' both have the id 97"),
        ("YQ== 256", ":257: the token b'a' is on line 98 already"),
        ("YWI= 99999999999", ":257: this token has the id 99999999999"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, line, message):
    with pytest.raises(sb.DataError, match=f"t.tiktoken{message}"):
        load_text(tmp_path, "t.tiktoken", ranks_file(BYTES) + line)


def test_a_missing_byte_and_misplaced_options_are_explained(tmp_path):
    with pytest.raises(sb.DataError, match="the byte 0xFF has no token"):
        load_text(tmp_path, "t.tiktoken", ranks_file(BYTES[:-1]))
    with pytest.raises(ValueError, match=r"split and special are for \.tiktoken files"):
        load_text(tmp_path, "t.json", trained().to_json(), split="gpt2")
