"""Pairs as other tools lay them out, and what the build says of its guesses."""

import csv
import io
import json
import pickle

import pytest

import snugbatch as sb
from tests.hub import tokenizer_folder

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")

ALPACA = [
    {"instruction": "Add.", "input": "1 2", "output": "3"},
    {"instruction": "Greet me.", "input": "", "output": "Hello"},
]
ROWS = "a cat\tun gato\nthe dog\tel perro\n"


@pytest.fixture
def build(tmp_path):
    def built(content, name="pairs.tsv", out="store", **options):
        (tmp_path / name).write_text(content, "utf-8")
        return sb.Pairs.build(tmp_path / name, None, tmp_path / out, **{"overwrite": True, **options})

    return built


def texts(data):
    return [(one["source"], one["target"]) for one in map(data.describe, range(len(data)))]


def messages(data):
    return [problem.message for problem in data.problems]


def as_csv(records):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("alpaca.json", json.dumps(ALPACA, indent=1)),
        ("alpaca.csv", as_csv([{**record, "text": "whole"} for record in ALPACA])),
        ("short.jsonl", f'{json.dumps(ALPACA[0])}\n{{"instruction": "Greet me.", "output": "Hello"}}'),
        ("dolly.json", json.dumps(ALPACA).replace('"input"', '"context"').replace('"output"', '"response"')),
    ],
    ids=["json", "csv", "no input", "dolly"],
)
def test_an_instruction_starts_the_source(build, name, content):
    data = build(content, name)
    assert (texts(data), data.problems) == ([("Add.\n1 2", "3"), ("Greet me.", "Hello")], [])
    assert list(data.summary()["guesses"].values()) == [2]
    assert data.summary()["read_fields"]["instruction"] == 2


def test_unread_fields_are_counted_and_those_that_matter_are_refused(build, tmp_path):
    text = json.dumps([{**ALPACA[0], "system": "Be brief.", "id": 1}])
    with pytest.raises(sb.DataError, match=r"ignore=\['instruction', 'system'\]"):
        build(text, "a.json", fields=("input", "output"))
    data = build(text, "a.json", fields=("input", "output"), ignore=["instruction", "system"])
    assert data.summary()["read_fields"] == {"input": 1, "output": 1}
    assert data.summary()["unused_fields"] == {"instruction": 1, "system": 1, "id": 1}
    nested = sb.Pairs.build([{"translation": {"en": "a", "de": "b"}}], None, tmp_path / "s", fields=("en", "de"))
    assert nested.summary()["unused_fields"] == {}


def test_a_guessed_header_is_named_and_header_settles_it(build, cli, tmp_path):
    (tmp_path / "it.tsv").write_text(f"it\tes\n{ROWS}")
    command = ["build", "pairs", tmp_path / "it.tsv", "--overwrite", "-o", tmp_path / "s"]
    assert "by which 'it' is the source and 'es' the target; if not, pass header=False" in cli(*command).err
    assert "Guessed: the table has a header" in cli("show", tmp_path / "s").out
    for flag, samples in [("--no-header", 3), ("--header", 2)]:
        summary = cli(*command, flag, "--json").json
        assert (summary["samples"], summary["guesses"]) == (samples, {})
    assert build(f"source\ttarget\n{ROWS}").summary()["guesses"] == {}
    assert texts(build(f"Satz\tfrase\n{ROWS}", header=True))[0] == ("a cat", "un gato")
    assert texts(build(f"source\ttarget\n{ROWS}", header=False))[0] == ("source", "target")


def test_a_header_that_swaps_the_sides_is_in_the_account(build):
    content = f"reference\tdocument\n{ROWS}"
    guessed, settled, bare = (build(content, out=str(header), header=header) for header in (None, True, False))
    assert texts(guessed)[0] == texts(settled)[0] == ("un gato", "a cat")
    assert "'document' is the source and 'reference' the target" in next(iter(guessed.summary()["guesses"]))
    assert (texts(bare)[:2], bare.problems, settled.problems) == (
        [("reference", "document"), ("a cat", "un gato")],
        [],
        [],
    )


def test_header_is_for_tables(build, tmp_path):
    with pytest.raises(ValueError, match="header and quotes are for one TSV or CSV file"):
        build(json.dumps(ALPACA), "a.json", header=True)
    with pytest.raises(ValueError, match="header and quotes are for one TSV or CSV file"):
        sb.Pairs.build(["a"], ["b"], tmp_path / "s", quotes=False)


def test_quotes_that_are_taken_off_are_counted_with_the_option_that_keeps_them(build):
    odd = '"Tea?""Yes."\t"Té?" dijo\nx\t"Sí."\n"open\tend\n'
    data = build(ROWS * 9 + odd)
    (problem,) = data.problems
    assert (problem.line, texts(data)[18][0]) == (19, 'Tea?"Yes.')
    assert "took the quotes off cells in 2 rows" in problem.message
    assert "pass quotes=False (--no-quotes)" in problem.message
    plain = build(ROWS * 9 + odd, quotes=False)
    assert (texts(plain)[18:], plain.problems) == ([tuple(row.split("\t")) for row in odd.splitlines()], [])
    assert not build(ROWS * 9 + odd, quotes=True).problems
    assert not build('"a cat"\t"un gato"\n"a dog"\t"un perro"\n').problems


@pytest.mark.parametrize(
    ("row", "is_doubted"),
    [
        ('"Tea?""Yes."\tx', True),
        ('"Yes."\tx', True),
        ('"say ""no"""\t"No," he said', False),
        ('"say ""no"""\t"5"" tall"', False),
        ('"two\nlines"\tx', False),
    ],
)
def test_pairs_and_tokens_doubt_the_same_quotes(row, is_doubted, build, tmp_path):
    (table := tmp_path / "table.tsv").write_text(text := f"source\ttarget\n{ROWS * 9}{row}\n")
    for data in (build(text), sb.Tokens.build(table, tmp_path / "tokens", tokenizer="bytes", field="source")):
        assert sum("took the quotes off cells in 1 row" in problem.message for problem in data.problems) == is_doubted


VOCAB = "<unk>\n<pad>\n<s>\n</s>\na\ncat\n"


def test_a_vocabularys_own_numbering_is_a_warning_or_is_kept(build, tmp_path):
    (vocab := tmp_path / "vocab.txt").write_text(VOCAB)
    data = build("a cat\ta\na dog\tcat a\n", source_vocab=vocab, target_vocab=vocab)
    (warning,) = [str(problem) for problem in data.problems if "numbering" in problem.message]
    assert warning.startswith("vocab.txt: warning: this vocabulary's own numbering differs: '<unk>' is 0 there and 1")
    assert (data[1]["source"].tolist(), "keep_vocab_ids=True" in warning) == ([5, 1, 2], True)

    kept = build("a cat\ta\na dog\tcat a\n", source_vocab=vocab, target_vocab=vocab, keep_vocab_ids=True)
    (batch,) = sb.Loader(pickle.loads(pickle.dumps(kept)), sb.Padded(64), shuffle=False, workers=0)
    assert sorted(batch["source"].tolist()) == [[4, 0, 3], [4, 5, 3]]
    assert sorted(batch["target"].tolist()) == [[4, 3, 1], [5, 4, 3]]
    assert (kept.decode([4, 3, 1]), list(kept.source_vocab), kept.vocab_sizes) == ("a", VOCAB.split(), (6, 6))
    assert (kept.summary()["source_unknown_tokens"], len(kept.problems)) == (1, 1)
    lent = build("cat\tdog\n", "dev.tsv", out="dev", source_vocab=kept, target_vocab=kept)
    assert (lent[0]["source"].tolist(), lent[0]["target"].tolist()) == ([5, 3], [0, 3])


@pytest.mark.parametrize(
    ("vocab", "ids", "pad"),
    [(["[PAD]", "a", "a", "[SEP]", "cat"], [1, 4, 3], 0), ({"cat": 0, "</s>": 2, "a": 1}, [1, 0, 2], 3)],
)
def test_kept_ids_under_other_names_and_with_some_missing(build, vocab, ids, pad):
    data = build("a cat\tx\n", source_vocab=vocab, keep_vocab_ids=True)
    assert (data[0]["source"].tolist(), data.pad_ids[0], data.source_vocab[-1]) == (ids, pad, "<unk>")


@pytest.mark.parametrize("vocab", [["a", "cat"], ["<pad>", "<unk>", "<eos>", "a", "cat"]])
def test_a_vocabulary_without_a_numbering_of_its_own_is_no_warning(build, vocab):
    assert not build("a cat\tx\n", source_vocab=vocab).problems


def nllb(**options):
    from transformers import NllbTokenizer

    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"acdeghlnoprtu"]
    return NllbTokenizer({token: number for number, token in enumerate(tokens)}, [], **options)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_target_gets_the_ids_of_text_target(build, tmp_path, legacy):
    tokenizer = nllb(src_lang="eng_Latn", tgt_lang="spa_Latn", legacy_behaviour=legacy)
    expected = tokenizer("a cat", text_target="un gato")
    assert tokenizer.convert_tokens_to_ids("spa_Latn") in expected["labels"]
    tokenizer.save_pretrained(tmp_path / "nllb")
    for given in (tokenizer, tmp_path / "nllb", tmp_path / "nllb/tokenizer.json"):
        data = build(ROWS, source_tokenizer=given, target_tokenizer=given)
        assert (data[0]["source"].tolist(), data[0]["target"].tolist()) == (expected["input_ids"], expected["labels"])
        assert (data.decode(data[0]["target"]), data.problems) == ("un gato", [])


def test_a_tokenizer_in_python_may_split_its_targets_otherwise(build):
    from transformers import ByT5Tokenizer

    class Marian(ByT5Tokenizer):
        shouts = False

        def _switch_to_input_mode(self):
            self.shouts = False

        def _switch_to_target_mode(self):
            self.shouts = True

        def _tokenize(self, text):
            return super()._tokenize(text.upper() if self.shouts else text)

    data, expected = build(ROWS, source_tokenizer=Marian(), target_tokenizer=Marian(), jobs=1), ByT5Tokenizer().encode
    assert (data[0]["source"].tolist(), data[0]["target"].tolist()) == (expected("a cat"), expected("UN GATO"))


def test_one_language_on_both_sides_is_a_warning(build):
    english, spanish = nllb(src_lang="eng_Latn"), nllb(src_lang="spa_Latn")
    assert (
        "both sides are marked 'eng_Latn'"
        in messages(build(ROWS, source_tokenizer=english, target_tokenizer=english))[0]
    )
    data = build(ROWS, source_tokenizer=english, target_tokenizer=spanish)
    assert (data[0]["target"].tolist(), data.problems, english.tgt_lang) == (spanish.encode("un gato"), [], None)


def test_t5s_prefix_starts_every_source(build):
    from transformers import AutoTokenizer

    tokenizer, prefix = AutoTokenizer.from_pretrained(tokenizer_folder("google-t5/t5-small")), "translate English: "
    data = build(ROWS, source_tokenizer=tokenizer, target_tokenizer=tokenizer, source_prefix=prefix)
    expected = tokenizer(f"{prefix}the dog", text_target="el perro")
    assert (data[1]["source"].tolist(), data[1]["target"].tolist()) == (expected["input_ids"], expected["labels"])
    lent = {"out": "dev", "source_tokenizer": data, "target_tokenizer": data}
    with pytest.raises(sb.DataError, match=f"has the prefix '{prefix}'; pass it again as source_prefix"):
        build(ROWS, **lent)
    assert build(ROWS, **lent, source_prefix=prefix)[1]["source"].tolist() == expected["input_ids"]
