"""No secret reaches a message or a store, and no name reaches a terminal raw."""

import base64
import json
import traceback
import warnings
from pathlib import Path
from urllib.parse import quote as escaped

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import snugbatch as sb
from snugbatch import fields
from snugbatch.core.credentials import without_credentials
from snugbatch.core.files import local_path
from snugbatch.core.problems import Problem, quote, warn
from snugbatch.core.retries import with_retries

# Only secrets have these letters, so any part of one shows.
MARKS = "QZ"
words = st.text(MARKS, min_size=1, max_size=9)
secrets = st.builds(
    str.join, st.text("/@:?&=#%+ '\\.", min_size=1, max_size=2), st.lists(words, min_size=1, max_size=3)
)
urls = st.builds(
    "{}://{}{}{}".format,
    st.sampled_from(["s3", "https", "simplecache::sftp", "zip://a/b::ftp"]),
    st.just("") | words.map("{}@".format) | st.builds("{}:{}@".format, words | st.just("me@home"), secrets),
    st.sampled_from(["host/store", "host:9000/a/b", "bucket/" + "long/" * 30]),
    st.just("") | st.builds("?v=1&sig={}&se={}".format, secrets, words),
)


def marks_in(*shown):
    return set(MARKS) & set(str(shown))


@given(urls)
def test_no_part_of_a_urls_secrets_is_shown(url):
    with pytest.raises(ValueError, match=r"is a URL") as refused:
        local_path("s3://" + url.rpartition("::")[2].partition("://")[2])
    assert not marks_in(without_credentials(url), quote([url]), quote(Path(url)), Problem(url, 1, ""), refused.value)
    text = f"see {url.replace(' ', '%20')} for it"
    with pytest.warns(sb.DataWarning, match="for it") as warned:
        warn(text)
    assert not marks_in(warned[0].message, Problem("file", 1, text), sb.DataError(text))


@settings(max_examples=50)
@given(urls, secrets, st.sampled_from(["key", "sas", "anything"]), st.sampled_from([str, repr, escaped]))
def test_no_part_of_a_secret_in_a_clients_error_is_shown(url, secret, name, spelt):
    options = {"client": {name: [secret.encode()]}, "endpoint_url": "https://me:ZQ@proxy", "region_name": "north"}

    def refuse():
        header = base64.b64encode(secret.encode()).decode()
        raise PermissionError(f"{url}, {spelt(secret)}, {secret.split('/')[0]}, ZQ, Basic {header} in north")

    with pytest.raises(OSError, match=r"cannot fetch it .* in north") as raised:
        with_retries(refuse, "fetch", url, options)
    assert not marks_in(traceback.format_exception(raised.value, limit=0))


@pytest.mark.parametrize(
    "path",
    ["abfss://data@account.dfs.core.windows.net/a", "hf://datasets/org/name@main/a", "file:///me@home/a", "a:b@c/d?"],
)
def test_what_is_no_secret_stays(path):
    assert without_credentials(path) == path


URL = "memory://QQ:ZZ/ZZ@bucket/a.wav?sig=QZ"


@pytest.mark.parametrize(
    "use",
    [
        lambda out: sb.Tokens.build(URL, out, tokenizer="bytes"),
        lambda out: sb.Tokens.build([{"text": "a"}], out, tokenizer="bytes").export(URL),
        lambda _: sb.Images.build(URL, "out"),
        lambda _: sb.Lines.build(URL, "out"),
        lambda _: sb.Pairs.build(URL, URL, "out"),
        lambda _: sb.Tokens.from_bin(URL, dtype="uint16", eos=0),
        lambda _: sb.Tokens.from_megatron(URL),
        lambda _: sb.Tokens(Path(URL)),
        lambda _: sb.Tokens(URL.replace("memory", "unknown")),
        lambda _: sb.Tokenizer.load(URL),
        lambda _: sb.Tokenizer.train(URL, vocab_size=300),
    ],
)
def test_a_url_in_place_of_a_path_is_named_without_its_secrets(use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((OSError, ValueError), match="bucket") as raised:
        use("out")
    assert not marks_in(traceback.format_exception(raised.value, limit=0))


@pytest.mark.parametrize("field", [fields.Audio(), fields.Image(), fields.Array()], ids=type)
def test_a_url_in_a_record_leaves_no_secret_in_the_store(field, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"x": "s3://me:pass/word@bucket/a.npy?sig=signed"}))
    with warnings.catch_warnings(action="ignore"):
        data = sb.Records.build(tmp_path / "in.jsonl", tmp_path / "store", fields={"x": field}, skip_bad=True)
    assert "s3://bucket/a.npy" in data.problems[0].message
    stored = b"".join(path.read_bytes() for path in data.path.iterdir())
    assert (b"word@" in stored, b"sig=" in stored) == (False, False)


def test_a_url_in_a_folders_metadata_leaves_no_secret_in_the_store(tmp_path):
    (folder := tmp_path / "photos/below").mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(folder / "a.png")
    (folder / "metadata.jsonl").write_text(json.dumps({"file_name": "s3://me:pass/word@bucket/a.png", "text": "a"}))
    with pytest.warns(sb.DataWarning, match="'s3://bucket/a.png' is a URL"):
        data = sb.Images.build(folder.parent, tmp_path / "store", skip_bad=True)
    assert b"word@" not in b"".join(path.read_bytes() for path in data.path.iterdir())


def test_terminal_escapes_in_a_files_name_are_written_out(tmp_path):
    (path := tmp_path / "a\x1b[2J.jsonl").write_text('{"text": "a"}\n{')
    with pytest.raises(sb.DataError, match=r"a\\x1b\[2J\.jsonl:2") as raised:
        sb.Tokens.build(path, tmp_path / "out\x1b", tokenizer="bytes")
    with pytest.warns(sb.DataWarning, match=r"a\\x1b") as warned:
        sb.Tokens.build(path, tmp_path / "out\x1b", tokenizer="bytes", skip_bad=True)
    assert ("\x1b" in f"{raised.value}{warned[0].message}", raised.value.problems[0].file) == (False, str(path))
