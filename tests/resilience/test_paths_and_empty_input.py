"""What every kind's build does with an empty input, and with an `out` that is no plain path."""

import pytest

import snugbatch as sb
from snugbatch import fields
from tests.resilience.corpora import CORPORA, OLD

BUILDS = {
    "tokens": lambda path, out: sb.Tokens.build(path, out, tokenizer="bytes"),
    "records": lambda path, out: sb.Records.build(path, out, fields={"text": fields.Value()}),
    "pairs": lambda path, out: sb.Pairs.build(path, None, out),
    "images": sb.Images.build,
    "lines": sb.Lines.build,
}


@pytest.mark.parametrize(
    ("kind", "name", "content"),
    [
        *((kind, "a.jsonl", "\n") for kind in BUILDS),
        ("tokens", "a.txt", ""),
        ("tokens", "a.csv", "id,text\r\n"),
        ("tokens", "a.json", "[]"),
        ("pairs", "a.tsv", "source\ttarget\n"),
        ("tokens", None, None),
        ("pairs", None, None),
    ],
)
def test_an_empty_store_is_a_warning(tmp_path, kind, name, content):
    if name:
        (tmp_path / name).write_text(content)
    for _ in range(2):
        with pytest.warns(sb.DataWarning, match="the store has no samples"):
            assert len(BUILDS[kind](tmp_path / name if name else iter([]), tmp_path / "store")) == 0


def test_empty_files_among_others_are_one_warning(tmp_path):
    for name, content in {"a.txt": "one", "b.txt": "", "c.csv": "text\n"}.items():
        (tmp_path / name).write_text(content)
    with pytest.warns(sb.DataWarning, match="b.txt: warning: no record is in this input, or in 1 other"):
        assert len(BUILDS["tokens"](tmp_path, tmp_path / "store")) == 1


@pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")
@pytest.mark.parametrize("kind", CORPORA)
def test_out_may_start_at_home_but_is_no_url(tmp_path, monkeypatch, cli, kind):
    corpus = CORPORA[kind]
    inputs = corpus.write(tmp_path / "home", OLD)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    data = corpus.build(inputs, "~/store")
    assert (data.path, len(sb.open_store("~/store"))) == (tmp_path / "home/store", len(data))
    assert corpus.build(inputs, "~/store").built.unchanged
    assert cli("check", "~/store").status == 0
    data.export("~/exported.jsonl", format="jsonl")
    with pytest.raises(ValueError, match=r"'s3://bucket/store' is a URL.* upload"):
        corpus.build(inputs, "s3://bucket/store")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_the_command_refuses_a_url_too(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("one")
    ran = cli("build", "tokens", "a.txt", "--tokenizer", "bytes", "-o", "gs://bucket/store")
    assert (ran.status, "'gs://bucket/store' is a URL" in ran.err, len(list(tmp_path.iterdir()))) == (2, True, 1)
