import ast
import json
from functools import cache

import pytest
from hypothesis import given

import snugbatch as sb
from snugbatch.bpe.formats import merges_vocab
from snugbatch.core.problems import DataWarning
from tests.bpe.samples import assert_same_ids, corpus, document_of, load_text, reference, texts, train, trained

NA, SPACE = "న".encode(), b" "


def file_of(*merges):
    ids = {merge if isinstance(merge, str) else repr(merge): id_ for id_, merge in enumerate(merges, 256)}
    return json.dumps({"merges": ids, "vocab": ids | {repr(NA): 40, repr(SPACE): 255}})


def by_the_formats_rule(content, text):
    """Apply the merges in order, map the characters, and spell out those without an id."""
    document = json.loads(content)
    pieces = [character.encode() for character in text]
    for key, id_ in sorted(document["merges"].items(), key=lambda merge: merge[1]):
        pair, joined = ast.literal_eval(key), []
        for piece in pieces:
            if joined and (joined[-1], piece) == pair:
                joined[-1] = id_
            else:
                joined.append(piece)
        pieces = joined
    ids, first_byte = document["vocab"], max(document["vocab"].values()) + 1
    pieces = [ids.get(repr(piece), piece) for piece in pieces]
    return [
        id_
        for piece in pieces
        for id_ in ([piece] if isinstance(piece, int) else [first_byte + byte for byte in piece])
    ]


@cache
def renumbered():
    content = merges_vocab.write(train(corpus(), split="none")._model, renumber=True)
    return content, sb.Tokenizer.from_json(content)


@given(texts)
def test_what_we_save_and_load_follows_the_formats_rule(text):
    content, loaded = renumbered()
    assert loaded.encode(text).tolist() == by_the_formats_rule(content, text)
    assert loaded.decode(loaded.encode(text, dropout=0.2)) == text


def test_renumbering_keeps_the_merges_and_needs_asking(tmp_path):
    ours, path = trained("none"), tmp_path / "merges_vocab.json"
    with pytest.raises(
        ValueError, match="would change the encoding: its ids are laid out differently; pass renumber=True"
    ):
        ours.save(path, "merges_vocab")
    with pytest.warns(DataWarning, match=r"no special tokens, so \['<eos>', '<pad>'\] are left out"):
        ours.save(path, "merges_vocab", renumber=True)
    loaded, text = sb.Tokenizer.load(path), "తెలుగు భాష పుస్తకం ."
    assert [loaded.decode([id_]) for id_ in loaded.encode(text)] == [ours.decode([id_]) for id_ in ours.encode(text)]
    assert (loaded.token_id("\u0c00"), loaded.token_id("."), loaded.token_id(" ")) == (0, 254, 255)
    assert json.loads(loaded.to_json()) == json.loads(path.read_text())
    with pytest.raises(ValueError, match='split="none" and unit="char"'):
        trained().save(path, "merges_vocab", renumber=True)


def test_characters_without_an_id_take_part_in_merges():
    content = file_of((b"%", b"'"), (256, b"\n"), (NA, 257), (b"\\", b'"'))
    ours, text = sb.Tokenizer.from_json(content), "న%'\n% '\\\"é"
    assert ours.encode(text).tolist() == by_the_formats_rule(content, text) == [258, 297, 255, 299, 259, 455, 429]
    assert_same_ids(ours, reference(document_of(ours)), text)
    assert sb.Tokenizer.from_json(ours.to_json()).encode(text).tolist() == ours.encode(text).tolist()
    with pytest.raises(sb.DataError, match="the id 41 at position 0 is unknown: no token has it"):
        ours.decode([41])


def test_it_can_be_extended_with_its_ids_kept():
    base = sb.Tokenizer.from_json(file_of((NA, NA), ("é".encode(), 256)))
    extended = train(["éనన éనన abab"], base=base, vocab_size=base.vocab_size + 5)
    assert extended.encode("éనన").tolist() == base.encode("éనన").tolist() == [257]
    assert_same_ids(extended, reference(document_of(extended)), "éనన abab é!")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (file_of("__import__('os').getcwd()"), 'merges: "__import__.* is not a pair of characters or ids'),
        (file_of("(b'a', b'b', b'c')"), "is not a pair of characters or ids"),
        (file_of((b"ab", NA)), "\"b'ab'\" is not one character's UTF-8"),
        (file_of((b"\xe0", NA)), "is not one character's UTF-8"),
        (file_of((256, NA)), "uses the id 256, which no earlier merge has"),
        (file_of((257, NA), (256, NA)), "uses the id 257, which no earlier merge has"),
        (file_of((40, NA)), "uses the id 40, which no earlier merge has"),
        (file_of("(b'a', b'b')", "(b'a',b'b')"), "repeats the merge with the id 256"),
        (file_of((NA, NA), (256, NA)).replace("257", "256"), "both have the id 256"),
        (file_of((NA, NA)).replace("255", "256"), "both have the id 256"),
        (file_of((NA, NA)).replace("256", "300", 1), "has one id in merges and another in vocab"),
        (file_of((NA, NA), *((id_, id_) for id_ in range(256, 356))), "the tokens' texts pass the limit of 128 MiB"),
        (file_of((NA, NA))[:-9], "cut off"),
        ('{"merges": [], "vocab": {}}', "merges must be an object"),
    ],
    ids=lambda value: value[:25],
)
def test_a_malformed_file_is_refused(tmp_path, content, message):
    with pytest.raises(sb.DataError, match=f"m.json.*{message}"):
        load_text(tmp_path, "m.json", content)


@pytest.mark.parametrize("name", ["small", "no_id_chars", "published"])
def test_the_originals_files(outside_data, tmp_path, name):
    folder = outside_data / "legacy/merges_vocab" / name
    ours, expected = (
        sb.Tokenizer.load(folder / "merges_vocab.json"),
        json.loads((folder / "expected.json").read_bytes()),
    )
    assert ours.vocab_size == expected["first_fallback_id"] + 256
    theirs = reference(document_of(ours))
    for case in expected["cases"]:
        assert ours.encode(case["text"]).tolist() == theirs.encode(case["text"]).ids == case["ids"]
        assert ours.decode(case["ids"]) == case["text"]
    ours.save(tmp_path / "again.json", "merges_vocab")
    assert json.loads((tmp_path / "again.json").read_bytes()) == json.loads((folder / "merges_vocab.json").read_bytes())
