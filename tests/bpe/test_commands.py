import io
import sys

import pytest

import snugbatch as sb
from tests.bpe.samples import corpus, trained


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("\n".join(corpus()), "utf-8")
    trained().save("t.json")
    return tmp_path


def pipe_in(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


def test_train_then_build_then_plan(cli, folder):
    special = ["--special", "<eos>", "--special", "<pad>"]
    ran = cli("bpe", "train", "text.txt", "-o", "new/t.json", "--vocab-size", 450, *special, "--json")
    assert ran.json == {"path": "new/t.json", "format": "huggingface", "vocab_size": trained().vocab_size}
    assert sb.Tokenizer.load("new/t.json").to_json() == trained().to_json()
    assert cli("build", "tokens", "text.txt", "-o", "store", "--tokenizer", "new/t.json").status == 0
    assert cli("plan", "store", "--pack", 128, "--json").json["samples"] == len(corpus())


def test_train_says_when_it_stops_early(cli, folder):
    ran = cli("bpe", "train", "text.txt", "--vocab-size", 9000)
    assert (ran.status, (folder / "tokenizer.json").exists()) == (0, True)
    assert "no pair is left" in ran.err


def test_decode_undoes_encode_through_a_pipe(cli, folder, monkeypatch):
    text = "the lower\n\n \x1b[31m తెలుగు\u2028€\n"
    pipe_in(monkeypatch, text.encode())
    ids = cli("bpe", "encode", "t.json", "--dropout", 0.3).out
    assert ids.count("\n") == 3
    pipe_in(monkeypatch, ids.encode())
    assert cli("bpe", "decode", "t.json").out == text


def test_encode_and_decode_as_json(cli, folder):
    assert cli("bpe", "encode", "t.json", "text.txt", "--json").json == [
        trained().encode(line).tolist() for line in corpus()
    ]
    assert cli("bpe", "encode", "t.json", "--text", "<eos>", "--allow-special", "--json").json == [0]
    assert cli("bpe", "decode", "t.json", "--ids", "[0, 1]", "--json").json == "<eos><pad>"


def test_pieces(cli, folder):
    (folder / "codes").write_text("#version: 0.2\ns u\n")
    assert cli("bpe", "encode", "codes", "--text", "sun é", "--pieces").out == "su@@ n é\n"
    assert cli("bpe", "encode", "t.json", "--text", "the lower€\x1b", "--pieces").out == "the| lower|€|\\x1b\n"


def test_a_terminal_gets_no_escape_codes_from_decode(cli, folder, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("bpe", "decode", "t.json", "--ids", trained().encode("\x1b[2J").tolist()).out == "\\x1b[2J\n"


def test_stats(cli, folder, monkeypatch):
    (folder / "few.txt").write_text("the lower €\n\n[red]\x1b\n", "utf-8")
    trained("gpt2", "byte").save("bytes.json")
    first, second = cli("bpe", "stats", "few.txt", "t.json", "bytes.json", "--json").json
    ids = trained().encode_batch(["the lower €", "[red]\x1b"]).values
    assert first == {
        "tokenizer": "t.json",
        "vocab_size": trained().vocab_size,
        "characters": 17,
        "words": 4,
        "tokens": len(ids),
        "characters_per_token": 17 / len(ids),
        "tokens_per_word": len(ids) / 4,
        "byte_fallback": 6 / len(ids),
        "unused_ids": trained().vocab_size - len(set(ids)),
        "sample": ["the", " lower", " ", "€"],
    }
    assert second["tokenizer"] == "bytes.json"
    assert "the| lower| |€" in cli("bpe", "stats", "few.txt", "t.json").out
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm-256color")
    assert "m lower\x1b[0m" in cli("bpe", "stats", "few.txt", "t.json").out


def test_convert_there_and_back(cli, folder):
    trained("gpt2", "byte").save("bytes.json")
    assert cli("bpe", "convert", "bytes.json", "-o", "b.tiktoken", "--json").json["format"] == "tiktoken"
    (folder / "b.tiktoken.json").unlink()
    assert (
        cli("bpe", "convert", "b.tiktoken", "-o", "c.json", "--special", "<eos>=0", "--special", "<pad>=1").status == 0
    )
    assert (folder / "c.json").read_bytes() == (folder / "bytes.json").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["train", "bad.txt", "--vocab-size", 400], 1, "bad.txt:2: "),
        (["train", "text.txt", "--vocab-size", 40], 2, "raise vocab_size"),
        (["train", "text.txt", "--vocab-size", 400, "-o", "text.txt"], 2, "text.txt is an input"),
        (["train", "bad.txt", "--vocab-size", 400, "--format", "tiktoken"], 2, 'unit="byte"'),
        (["encode", "t.json", "bad.txt"], 1, "bad.txt:2: "),
        (["encode", "t.json"], 1, "<stdin>:2: "),
        (["encode", "t.json", "some words"], 1, "--text"),
        (["encode", "absent.json", "--text", "a"], 1, "absent.json"),
        (["decode", "t.json", "text.txt"], 1, "text.txt:1: "),
        (["decode", "t.json", "--ids", "1 999"], 1, "the id 999 at position 1 is unknown"),
        (["stats", "bad.txt", "t.json"], 1, "bad.txt:2: "),
        (["convert", "t.json", "-o", "codes.bpe"], 2, "would change the encoding"),
        (["convert", "t.json", "-o", "x", "--special", "<eos>"], 2, "a token and its id"),
    ],
)
def test_faults_get_a_message_and_a_status(cli, folder, monkeypatch, arguments, status, message):
    (folder / "bad.txt").write_bytes(b"good\nbad \xff\n")
    pipe_in(monkeypatch, b"good\nbad \xff\n")
    ran = cli("bpe", *arguments)
    assert (ran.status, message in ran.err) == (status, True), ran.err
