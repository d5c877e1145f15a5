"""Inputs at URLs: in fsspec's memory and local file systems, and on a server on loopback."""

import gzip
import io
import json
import pickle
import re
import tarfile
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote
from uuid import uuid4

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import snugbatch as sb
from snugbatch.core import remote_files, retries
from snugbatch.core.digests import digest_bytes
from snugbatch.inputs.opening import find_inputs
from snugbatch.inputs.sources import Reading

TEXTS = [f"text {number} " + "x" * (number % 50) for number in range(300)]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
REPOSITORY = "/datasets/org/name"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.files` with ranges, and as much of the Hub's interface as listing a data set takes."""

    def do_GET(self):
        server, path = self.server, unquote(self.path.partition("?")[0])
        if status := server.fault(self):
            return self.answer(status)
        if path.startswith(f"/api{REPOSITORY}"):
            return self.answer(200, json.dumps(self.described(path)).encode())
        if (content := server.files.get(path.removeprefix(f"{REPOSITORY}/resolve/main"))) is None:
            return self.answer(404)
        version = {"ETag": digest_bytes(content)} if server.has_versions else {}
        if server.has_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.answer(206, content[int(asked[1]) : int(asked[2]) + 1], version)
        return self.answer(200, content, version)

    def do_HEAD(self):
        self.do_GET()

    def described(self, path):
        if "/tree/main" not in path:
            return {"id": "org/name"}
        files = self.server.files.items()
        listed = [{"type": "file", "path": name[1:], "size": len(own), "oid": digest_bytes(own)} for name, own in files]
        listed.append({"type": "directory", "path": "data", "oid": "0"})
        below, is_deep = path.partition("/tree/main")[2].strip("/"), "recursive=true" in self.path.lower()
        parents = ((own, own["path"].rpartition("/")[0]) for own in listed)
        return [own for own, parent in parents if parent == below or (is_deep and parent.startswith(below))]

    def answer(self, status, content=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(content) * ("/api/" not in self.path)
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def small_blocks_and_no_pauses(monkeypatch):
    monkeypatch.setattr(remote_files, "_BLOCK_BYTES", 4096)
    monkeypatch.setattr(retries, "_PAUSES", (0, 0))


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.files, own.sent, own.fault = {"/a.jsonl": LINES}, 0, lambda _: None
        own.has_ranges = own.has_versions = True
        own.url = f"http://127.0.0.1:{own.server_port}"
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield own
        own.shutdown()


def in_memory(files):
    url = f"memory://{uuid4().hex}"
    fsspec.filesystem("memory").pipe({f"{url}/{name}": content for name, content in files.items()})
    return url


def build(inputs, out, **options):
    return sb.Tokens.build(inputs, out, **{"tokenizer": "bytes", "shard_bytes": 3000, "jobs": 1, **options})


def texts(data):
    return [data.decode(sample["tokens"]) for sample in data]


def parquet(**columns):
    pq.write_table(pa.table(columns), written := io.BytesIO(), row_group_size=40)
    return written.getvalue()


def in_each_format():
    with pa.ipc.new_file(arrow := io.BytesIO(), (table := pa.table({"text": TEXTS})).schema) as writer:
        writer.write(table)
    with tarfile.open(fileobj=(tar := io.BytesIO()), mode="w") as archive:
        for number, text in enumerate(TEXTS):
            (entry := tarfile.TarInfo(f"{number}.text")).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    files = {"a.jsonl": LINES, "a.jsonl.gz": gzip.compress(LINES), "a.csv": "\n".join(["text", *TEXTS]).encode()}
    return files | {"a.parquet": parquet(text=TEXTS), "a.arrow": arrow.getvalue(), "a.tar": tar.getvalue()}


@pytest.mark.parametrize("name", in_each_format())
def test_a_url_gives_the_store_that_the_file_does(tmp_path, name):
    (tmp_path / name).write_bytes(content := in_each_format()[name])
    local, remote = (
        build(tmp_path / name, tmp_path / "a"),
        build(f"{in_memory({name: content})}/{name}", tmp_path / "b"),
    )
    assert remote.fingerprint == local.fingerprint and len(remote) == len(TEXTS)


def test_patterns_ranges_and_lists(tmp_path):
    url = in_memory({"0.txt": b"a", "1.txt": b"b", "more/0.txt": b"c"})
    (tmp_path / "0.txt").write_text("d")
    assert texts(build(f"{url}/*", tmp_path / "a")) == ["a", "b", "c"]
    assert texts(build([f"{url}/{{0..1}}.txt", f"{url}/more", tmp_path / "0.txt"], tmp_path / "b")) == list("abcd")
    with pytest.raises(FileNotFoundError, match=r"\*\.csv"):
        build(f"{url}/*.csv", tmp_path / "c")


def test_every_kind_reads_urls_from_the_command_line(tmp_path, cli):
    Image.new("RGB", (40, 20)).save(image := io.BytesIO(), "PNG")
    (tmp_path / "a.parquet").write_bytes(parquet(image=[image.getvalue()], text=["a"]))
    (tmp_path / "a.txt").write_text("a b\n")
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "chosen": "b", "rejected": "c"}')
    url = tmp_path.as_uri()
    for kind, *flags in (
        ["images", f"{url}/a.parquet"],
        ["lines", f"{url}/a.parquet"],
        ["records", f"{url}/a.parquet", "--field", "image=image", "--field", "text"],
        ["pairs", f"{url}/a.txt", f"{url}/a.txt"],
        ["preferences", f"{url}/a.jsonl", "--tokenizer", "bytes"],
    ):
        assert (
            cli("build", kind, *flags, "-o", tmp_path / kind, "--storage-options", "{}", "--json").json["samples"] == 1
        )


def test_a_data_set_on_the_hub_has_splits(tmp_path, server):
    server.files = {"/README.md": b"Notes", "/.gitattributes": b"*"}
    server.files |= {f"/data/{split}-00000-of-00001.parquet": parquet(text=[split]) for split in ("train", "test")}
    url, options = f"hf:/{REPOSITORY}", {"storage_options": {"endpoint": server.url, "token": False}}
    with pytest.warns(sb.DataWarning, match="left out 'data/test-00000-of-00001.parquet'"):
        assert texts(build(url, tmp_path / "train", **options)) == ["train"]
    for is_first in (True, False):
        server.sent = 0
        assert texts(build(url, tmp_path / "test", split="test", **options)) == ["test"]
        assert bool(server.sent) == is_first
    server.files["/data/test-00000-of-00001.parquet"] = parquet(text=["TEST"])
    with pytest.raises(sb.DataError, match="this input changed"):
        build(url, tmp_path / "test", split="test", **options)


def test_a_worker_fetches_only_its_own_part(server):
    [source] = find_inputs(f"{server.url}/a.jsonl", Reading(shard_bytes=3000)).open()
    chunk = pickle.loads(pickle.dumps(next(source.chunks())))
    remote_files.forget_blocks()
    server.sent = 0
    assert chunk.digest() and len(chunk.read()) > 50
    assert server.sent == 4096 < len(LINES)


@pytest.mark.parametrize("has_versions", [True, False])
def test_a_rerun_notices_a_change_of_the_same_size(tmp_path, server, has_versions):
    server.has_versions, url = has_versions, f"{server.url}/a.jsonl"
    assert texts(build(url, tmp_path)) == TEXTS and server.sent == len(LINES)
    assert build(url, tmp_path).built.unchanged and server.sent == len(LINES) * (1 if has_versions else 2)
    server.files["/a.jsonl"] = LINES.replace(b"text 299", b"TEXT 299")
    with pytest.raises(sb.DataError, match="holds an earlier store"):
        build(url, tmp_path)
    assert build(url, tmp_path, overwrite=True).built.new_shards == 1


def test_a_file_that_changes_during_the_build_is_refused(tmp_path, server):
    server.fault = lambda _: server.files.update({"/a.jsonl": LINES.replace(b"x", b"y")} if server.sent else {})
    with pytest.raises(sb.DataError, match="changed while the build was reading it"):
        build(f"{server.url}/a.jsonl", tmp_path, skip_bad=True)


def test_failed_reads_are_tried_again_and_finished_shards_kept(tmp_path, server):
    url, failures = f"{server.url}/a.jsonl", []

    def fail_late(request):
        if request.headers.get("Range", "").startswith("bytes=409600") and len(failures) < 5:
            failures.append(503)
            return 503
        return None

    server.files["/a.jsonl"], server.fault = LINES * 30, fail_late
    with pytest.raises(OSError, match="tried 3 times"):
        build(url, tmp_path, shard_bytes=50_000)
    assert len(data := build(url, tmp_path, shard_bytes=50_000)) == 30 * len(TEXTS) and data.built.kept_shards > 0


def test_without_its_host_a_store_opens_only_for_the_call_that_made_it(tmp_path, server):
    build(url := f"{server.url}/a.jsonl", tmp_path)
    server.fault = lambda _: 503
    with pytest.warns(sb.DataWarning, match="cannot list it .* may be out of date"):
        assert texts(build(url, tmp_path)) == TEXTS
    for other, options in ((url, {"eos": True}), (url, {"split": "test"}), (f"{server.url}/b.jsonl", {})):
        with pytest.raises(OSError, match="cannot list it"):
            build(other, tmp_path, **options)
    server.fault = lambda _: 404
    with pytest.raises(FileNotFoundError, match=r"a\.jsonl"):
        build(url, tmp_path)


def test_what_cannot_be_read_rightly_is_refused(tmp_path, server):
    with pytest.raises(sb.DataError, match="differ only in their queries"):
        build([f"{server.url}/a.jsonl?part={part}" for part in "12"], tmp_path)
    server.has_ranges = False
    with pytest.raises(sb.DataError, match="cannot send a part of this file"):
        build(f"{server.url}/a.jsonl", tmp_path)


@pytest.mark.parametrize("status", [None, 401, 404, 503])
def test_no_secret_reaches_a_message_or_the_store(tmp_path, server, cli, status):
    secret = "hunter" + "2secret"
    server.files["/a.jsonl"], server.fault = LINES + b"{broken\n", lambda _: status
    url = f"{server.url.replace('//', f'//user:{secret}@')}/a.jsonl?signature={secret}"
    options = {"headers": {"X-Token": secret}}
    with pytest.raises((OSError, sb.DataError)) as caught:
        build(url, tmp_path, storage_options=options)
    flags = ["build", "tokens", url, "-o", tmp_path, "--tokenizer", "bytes", "--skip-bad", "--storage-options"]
    ran, mistyped = cli(*flags, json.dumps(options)), cli(*flags, str(options))
    assert (ran.status == 0) == (status is None) and f"{server.url}/a.jsonl" in ran.err
    stored = [path.read_bytes().decode("latin-1") for path in tmp_path.iterdir()]
    assert secret not in "".join([*traceback.format_exception(caught.value), ran.out, ran.err, mistyped.err, *stored])
