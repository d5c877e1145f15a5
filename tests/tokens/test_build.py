import gzip
import json
import lzma
import pickle
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import snugbatch as sb
from snugbatch.building.locks import locked
from tests.tokens.twins import ids_of, samples_of, write_jsonl

ROWS = [[5, 0, 300], [7], [1, 2, 3, 4]]
JSONL = "".join(json.dumps({"tokens": row}) + "\n" for row in ROWS).encode()


def build(tmp_path, inputs, **options):
    return sb.Tokens.build(inputs, tmp_path / "store", **options)


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.jsonl.gz", gzip.compress(JSONL)),
        ("a.jsonl.xz", lzma.compress(JSONL)),
        ("a.jsonl.zst", pa.compress(JSONL, "zstd", asbytes=True)),
        ("bom.JSONL", b"\xef\xbb\xbf" + JSONL.replace(b"\n", b"\r\n\r\n").rstrip()),
        ("utf16.jsonl", JSONL.decode().encode("utf-16")),
        ("array.json", json.dumps([{"Tokens": row} for row in ROWS], indent=2).encode()),
        ("bare.jsonl", "\n".join(map(json.dumps, ROWS)).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_of_ids(tmp_path, name, content):
    data = build(tmp_path, saved(tmp_path, name, content))
    assert ids_of(data) == ROWS
    assert data.sizes().tolist() == [3, 1, 4]
    assert data.problems == []


def test_parquet_and_iterables(tmp_path):
    import datasets
    import torch

    pq.write_table(pa.table({"input_ids": ROWS}), tmp_path / "a.parquet")
    hugging_face = datasets.Dataset.from_dict({"tokens": ROWS[::-1]}).select([2, 1, 0])
    inputs = [tmp_path / "a.parquet", ROWS, map(np.array, ROWS), map(torch.tensor, ROWS), hugging_face]
    for number, records in enumerate([*inputs, ({"input_ids": row} for row in ROWS)]):
        assert ids_of(sb.Tokens.build(records, tmp_path / f"store{number}")) == ROWS


@pytest.mark.parametrize(
    ("document", "texts"), [("line", ["a", "bé", "c"]), ("paragraph", ["a\nbé", "c"]), ("file", ["a\nbé\n\n \nc\n"])]
)
def test_what_a_record_of_plain_text_is(tmp_path, document, texts):
    data = build(tmp_path, saved(tmp_path, "a.txt", "a\nbé\n\n \nc\n".encode()), tokenizer="bytes", document=document)
    assert [bytes(ids).decode().strip() for ids in ids_of(data)] == [text.strip() for text in texts]


def test_a_line_separator_inside_a_string_ends_no_record(tmp_path):
    path = saved(tmp_path, "a.jsonl", '{"text": "a"}\n{"text": "b\u2028c"}\n{"text": "d"}\n'.encode())
    data = build(tmp_path, path, tokenizer="bytes")
    assert [data.decode(ids) for ids in ids_of(data)] == ["a", "b\u2028c", "d"]


def test_records_of_every_sort_keep_their_order(tmp_path):
    records = [
        {"text": "hi"},
        {"tokens": [4, -5, 0]},
        {"input_ids": [0, 1, 2], "labels": [-100, -100, 2]},
        {"prompt": "q", "completion": "ab"},
        {"input_ids": [9, 8, 7, 0], "attention_mask": [1, 1, 1, 0], "completion_mask": [0, 1, 1, 0]},
        {"tokens": [2**40], "note": {"nested": 1.5}},
    ]
    data = build(tmp_path, write_jsonl(tmp_path / "a.jsonl", records), tokenizer="bytes", eos=True)
    yes, no, eos = True, False, (256, True)
    assert samples_of(data) == [
        [(104, yes), (105, yes), eos],
        [(4, yes), (5, no), (0, yes), eos],
        [(0, no), (1, no), (2, yes), eos],
        [(113, no), (97, yes), (98, yes), eos],
        [(9, no), (8, yes), (7, yes), eos],
        [(2**40, yes), eos],
    ]


def test_groups_keep_a_short_last_one_and_never_span_files_or_notice_shards(tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", [{"tokens": [i]} for i in range(50)])
    write_jsonl(tmp_path / "in/b.jsonl", [{"tokens": [i]} for i in range(50, 54)])
    data = build(tmp_path, tmp_path / "in", group=3, eos=99, shard_bytes=100)
    groups = [range(i, min(i + 3, stop)) for start, stop in [(0, 50), (50, 54)] for i in range(start, stop, 3)]
    assert ids_of(data) == [[token for i in group for token in (i, 99)] for group in groups]
    assert data.summary()["shards"] > 5
    assert data.place(16) == (str(tmp_path / "in/a.jsonl"), 49)
    assert data.place(-1) == (str(tmp_path / "in/b.jsonl"), 4)


@pytest.mark.parametrize(("highest", "bits"), [(255, 8), (256, 16), (70000, 32), (2**32, 64)])
def test_ids_take_the_narrowest_type_that_holds_them(tmp_path, highest, bits):
    data = build(tmp_path, [[1, highest]])
    assert ids_of(data) == [[1, highest]]
    shard = pa.ipc.open_file(next(data.path.glob("*.arrow")))
    assert shard.num_record_batches == 1
    assert shard.schema.field("tokens.tokens").type.value_type.bit_width == bits


def test_a_forced_type_names_the_id_that_does_not_fit(tmp_path):
    with pytest.raises(sb.DataError, match=r"a\.jsonl:2: the id 70000 does not fit uint16"):
        build(tmp_path, write_jsonl(tmp_path / "a.jsonl", [[1], [2, -70000]]), dtype="uint16")


BAD_LINES = {
    b'{"tokens": [1, 2': "JSON",
    b'{"body": "x", "id": 3}': "fields found are 'body', 'id'",
    b'{"tokens": [1, 2.5]}': "entry 1 of 'tokens' is 2.5",
    b'{"tokens": [1, true]}': "is True",
    b'{"tokens": ["a"]}': "is 'a'",
    b'{"tokens": []}': "is empty",
    b'{"text": ""}': "is empty",
    b'{"tokens": [99999999999999999999]}': "99999999999999999999",
    b'{"text": "caf\xe9"}': "encoding",
    b'{"text": "\\ud800"}': "U+D800",
    b'{"input_ids": [1, 2], "labels": [2, -100]}': "not shifted",
    b'{"input_ids": [1, 2], "labels": [1]}': "1 entries for 2 ids",
    b'{"messages": [{"role": "user", "content": "x"}]}': "no chat template",
    b"7": "must be text or a list",
}


def test_one_pass_names_every_bad_record_and_publishes_nothing(tmp_path):
    path = saved(tmp_path, "a.jsonl", b"".join(b'{"tokens": [1]}\n' + line + b"\n" for line in BAD_LINES))
    with pytest.raises(sb.DataError, match="skip_bad") as raised:
        build(tmp_path, path, tokenizer="bytes", shard_bytes=120)
    problems = raised.value.problems
    assert [(problem.file, problem.line) for problem in problems] == [
        (str(path), 2 * n + 2) for n in range(len(BAD_LINES))
    ]
    for problem, words in zip(problems, BAD_LINES.values(), strict=True):
        assert words in problem.message
    assert len((tmp_path / "store/problems.jsonl").read_text().splitlines()) == len(BAD_LINES)
    with pytest.raises(sb.DataError, match="did not finish"):
        sb.Tokens(tmp_path / "store")

    with pytest.warns(sb.DataWarning, match=f"Skipped {len(BAD_LINES)} bad records"):
        data = build(tmp_path, path, tokenizer="bytes", shard_bytes=120, skip_bad=True)
    assert ids_of(data) == [[1]] * len(BAD_LINES)
    assert sb.Tokens(data.path).problems == problems
    assert data.built.new_shards == 0
    with pytest.raises(sb.DataError, match="built without them"):
        build(tmp_path, path, tokenizer="bytes", shard_bytes=120)


def test_only_twenty_problems_are_printed(tmp_path):
    with pytest.raises(sb.DataError, match=r"and 30 more\n50 errors.*problems\.jsonl") as raised:
        build(tmp_path, saved(tmp_path, "a.jsonl", b"{}\n" * 50))
    assert len(raised.value.problems) == 50


def test_a_large_file_without_the_field_gets_one_message(tmp_path):
    with pytest.raises(sb.DataError, match=r"in 10,001 records in a row.*'body'.*--field") as raised:
        build(tmp_path, saved(tmp_path, "a.jsonl", b'{"body": "x"}\n' * 10_001), tokenizer="bytes")
    assert len(raised.value.problems) == 1


def test_a_cut_off_archive_is_named(tmp_path):
    content = "".join(json.dumps({"tokens": [i]}) + "\n" for i in range(5000)).encode()
    with pytest.raises(sb.DataError, match=r"a\.jsonl\.gz:\d+: .*cut"):
        build(tmp_path, saved(tmp_path, "a.jsonl.gz", gzip.compress(content)[:-500]))


@pytest.mark.parametrize("tokens", [2, ["a", "b"]])
def test_a_corpus_with_its_own_idea_of_tokens_is_pointed_to_its_text(tmp_path, tokens):
    with pytest.raises(sb.DataError, match=r"not token ids; to read 'text' instead.*--field text"):
        build(tmp_path, [{"tokens": tokens, "text": "a b"}], tokenizer="bytes")


def test_input_ids_named_in_another_case_keep_their_labels(tmp_path):
    data = build(tmp_path, [{"Input_IDs": [1, 2], "Labels": [-100, 2]}], field="Input_IDs")
    assert data[0]["loss_mask"].tolist() == [False, True]


def test_text_needs_a_tokenizer(tmp_path):
    with pytest.raises(sb.DataError, match="--tokenizer"):
        build(tmp_path, saved(tmp_path, "a.txt", b"hello\n"))


def test_a_sample_without_a_target_is_a_warning(tmp_path):
    with pytest.warns(sb.DataWarning, match=":2: warning: this sample has no target") as warned:
        data = build(tmp_path, [[1, 2], [3, -4]])
    assert warned[0].filename == __file__
    assert len(data) == 2


def test_no_records_make_an_empty_store(tmp_path):
    data = build(tmp_path, saved(tmp_path, "a.jsonl", b"\n"))
    assert len(data) == len(sb.Loader(data, sb.Packed(8))) == 0


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"group": 0}, ValueError, "group must be at least 1"),
        ({"dtype": "float32"}, ValueError, "integer type"),
        ({"eos": True}, ValueError, "no tokenizer"),
        ({"eos": 300, "dtype": "uint8"}, ValueError, "300 does not fit"),
        ({"eos": "</s>", "tokenizer": "bytes"}, ValueError, "no such token"),
        ({"document": "page"}, ValueError, "'line', 'paragraph', 'file'"),
        ({"tokenizer": 3}, TypeError, "tokenizer must be"),
        ({"tokenizer": "typo/tokenizer.json"}, FileNotFoundError, "no such tokenizer"),
        ({"engine": "spark"}, ValueError, "'local', 'ray'"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        build(tmp_path, ROWS, **options)
    assert not (tmp_path / "store").exists()


def test_a_rerun_does_nothing_and_a_change_needs_overwrite(tmp_path):
    a, b = write_jsonl(tmp_path / "in/a.jsonl", ROWS), write_jsonl(tmp_path / "in/b.jsonl", ROWS[:1])
    first = build(tmp_path, tmp_path / "in")
    (first.path / "notes.txt").write_text("mine")
    written = {path: path.stat().st_mtime_ns for path in first.path.iterdir()}
    assert build(tmp_path, tmp_path / "in").built.unchanged
    assert {path: path.stat().st_mtime_ns for path in first.path.iterdir()} == written

    a.touch()
    assert build(tmp_path, tmp_path / "in").built.unchanged
    with pytest.raises(sb.DataError, match=r"group changed from 1 to 2\n.*overwrite"):
        build(tmp_path, tmp_path / "in", group=2)
    write_jsonl(b, [[5, 0, 301]])
    with pytest.raises(sb.DataError, match=r"b\.jsonl: this input changed") as raised:
        build(tmp_path, tmp_path / "in")
    assert len(raised.value.problems) == 1
    with pytest.raises(sb.DataError, match=r"b\.jsonl: this input was removed"):
        build(tmp_path, a)

    second = build(tmp_path, tmp_path / "in", overwrite=True)
    assert (second.built.kept_shards, second.built.new_shards) == (1, 1)
    assert second.fingerprint != first.fingerprint
    assert (ids_of(first)[-1], ids_of(second)[-1]) == ([5, 0, 300], [5, 0, 301])
    assert len(list(second.path.glob("*.arrow"))) == 2
    assert (second.path / "notes.txt").read_text() == "mine"


def test_other_records_from_python_need_overwrite(tmp_path):
    build(tmp_path, ROWS)
    assert build(tmp_path, iter(ROWS)).built.unchanged
    with pytest.raises(sb.DataError, match="changed"):
        build(tmp_path, ROWS[:2])


def test_an_interrupted_build_leaves_the_earlier_store(tmp_path):
    def interrupted():
        yield from ([i] for i in range(40))
        raise KeyboardInterrupt

    build(tmp_path, ROWS)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, interrupted(), overwrite=True, shard_bytes=64, jobs=1)
    assert ids_of(sb.Tokens(tmp_path / "store")) == ROWS


def test_ranks_that_all_call_build_wait_for_the_first(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    monkeypatch.setenv("WORLD_SIZE", "3")
    with ThreadPoolExecutor() as pool:
        with locked(tmp_path / "store"):
            ranks = [pool.submit(build, tmp_path, path) for _ in range(3)]
            assert not wait(ranks, timeout=0.2).done
        assert sorted(rank.result().built.unchanged for rank in ranks) == [False, True, True]


def test_a_users_file_is_not_replaced_because_of_its_name(tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store/manifest.json").write_text('{"name": "my web app"}')
    with pytest.raises(sb.DataError, match="choose another folder"):
        build(tmp_path, ROWS, overwrite=True)
    assert "web app" in (tmp_path / "store/manifest.json").read_text()


def test_very_many_small_files_share_shards(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(1100):
        (tmp_path / f"in/{number:04}.txt").write_text(f"\n{number}")
    data = build(tmp_path, tmp_path / "in", tokenizer="bytes", jobs=1)
    assert [int(bytes(ids)) for ids in ids_of(data)] == list(range(1100))
    assert data.summary()["shards"] < 20
    assert data.place(1042) == (str(tmp_path / "in/1042.txt"), 2)
    (tmp_path / "in/0500b.txt").write_text("new")
    assert build(tmp_path, tmp_path / "in", tokenizer="bytes", jobs=1, overwrite=True).built.new_shards <= 2


def test_a_dataset_pickles_small_after_it_was_read(tmp_path):
    data = sb.Tokens(build(tmp_path, [[1, 2]] * 5000).path, pad_id=7)
    data[0], data.sizes()
    copy = pickle.loads(blob := pickle.dumps(data))
    assert len(blob) < 2000
    assert (copy.pad_id, copy.fingerprint, ids_of(copy)) == (7, data.fingerprint, ids_of(data))
