import json
import os
import pickle
import shutil
import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.storage import in_place
from tests.tokens.twins import ids_of

FIXTURES = Path(__file__).parent.parent / "fixtures" / "token_files"
CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}
DOCUMENTS = [[[5, 6, 7]], [[8, 9], [10]], [[11, 12, 13, 14]]]


def write_pair(prefix, documents, dtype="uint16", *, multimodal=False):
    """Megatron's writer, in plain Python. A document is a list of sequences."""
    sequences = [sequence for document in documents for sequence in document]
    starts = np.cumsum([0, *map(len, sequences)])[:-1] * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, documents)])
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(sequences), len(firsts))
    tables = struct.pack(f"<{len(sequences)}i{len(sequences) + len(firsts)}q", *map(len, sequences), *starts, *firsts)
    Path(f"{prefix}.idx").write_bytes(head + tables + bytes(len(sequences) * multimodal))
    np.array([token for sequence in sequences for token in sequence], dtype).tofile(f"{prefix}.bin")
    return prefix


def joined(documents):
    return [[token for sequence in document for token in sequence] for document in documents]


@pytest.mark.parametrize("name", ["uint16", "int32"])
@pytest.mark.parametrize("suffix", ["", ".idx", ".bin"])
def test_files_that_megatron_wrote(outside_data, name, suffix):
    expected = json.loads((outside_data / "megatron/expected.json").read_text())[name]["sequences_by_document"]
    data = sb.Tokens.from_megatron(outside_data / f"megatron/{name}{suffix}")
    assert ids_of(data) == joined(expected)
    assert data.max_id == max(map(max, joined(expected)))


def test_an_export_is_what_megatron_writes(outside_data, tmp_path):
    sb.Tokens.from_megatron(outside_data / "megatron/int32").export(tmp_path / "out", format="megatron")
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"out.{suffix}").read_bytes() == (outside_data / f"megatron/int32.{suffix}").read_bytes()


@given(
    st.lists(st.lists(st.lists(st.integers(0, 127), max_size=9), max_size=3), max_size=12),
    st.sampled_from(list(CODES)),
    st.booleans(),
)
def test_any_pair_reads_as_its_documents(tmp_path_factory, documents, dtype, multimodal):
    prefix = write_pair(tmp_path_factory.mktemp("pair") / "a.b", documents, dtype, multimodal=multimodal)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(in_place, "_DOCUMENTS_A_SHARD", 3)
        data, expected = sb.Tokens.from_megatron(prefix), joined(documents)
        assert ids_of(pickle.loads(pickle.dumps(data))) == expected
    assert data.first_sample_with_id_from(100) == next(
        (n for n, ids in enumerate(expected) if max([0, *ids]) >= 100), None
    )
    batches = sb.Loader(data, sb.Padded(batch_size=1), workers=0)
    assert sorted(batch["input_ids"][0].tolist() for batch in batches) == sorted(filter(None, expected))


def test_a_pair_mixes_with_a_store_and_is_not_copied(tmp_path):
    pair = sb.Tokens.from_megatron(write_pair(tmp_path / "a", DOCUMENTS), tokenizer="bytes")
    store = sb.Tokens.build([{"text": "hi"}], tmp_path / "store", tokenizer="bytes")
    [batch] = sb.Loader(sb.Mix([pair.select([2, 0]), store]), sb.Packed(9))
    assert sorted(batch["input_ids"][0]) == [5, 6, 7, 11, 12, 13, 14, *b"hi"]
    assert np.shares_memory(pair._table.values("tokens", 1), pair._store.documents.ids)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.bin", "a.idx", "store"]


def patched(place, new):
    return lambda content: content[:place] + new + content[place + len(new) :]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("idx", lambda content: content[:-3], "it is cut off: its header asks for 114 bytes, and it has 111"),
        ("idx", lambda content: content[:20], "cut off within its header"),
        ("idx", lambda content: b"", "cut off within its header"),
        ("idx", patched(0, b"TNTIDX"), "is not a Megatron index"),
        ("idx", patched(9, b"\2"), "unknown version 2"),
        ("idx", patched(17, b"\7"), "holds float32 numbers"),
        ("idx", patched(17, b"\x63"), "the unknown type 99"),
        ("idx", patched(18, b"\xff" * 8), "cut off"),
        ("idx", patched(58, b"\xf0"), "sequence 1 points outside the ids of a.bin, at byte 240"),
        ("idx", patched(34, b"\x09"), "sequence 0, of length 9, does not end where the next starts"),
        ("idx", patched(90, b"\x09"), "the sequences of documents 0 to 2 are out of order"),
        ("idx", patched(106, b"\3"), "its documents do not cover its 4 sequences"),
        ("bin", lambda content: content[:-1], "it points outside a.bin: it ends at byte 20, and that file has 19"),
        ("bin", lambda content: content * 2, "does not reach the end of a.bin"),
    ],
)
def test_a_damaged_pair_is_refused_by_name(tmp_path, cli, suffix, damage, message):
    path = write_pair(tmp_path / "a", DOCUMENTS).with_suffix(f".{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(sb.DataError, match=f"a.idx: .*{message}"):
        sb.Tokens.from_megatron(tmp_path / "a")
    assert message in cli("check", tmp_path / "a.idx").err


def test_check_reads_all_of_a_large_index_and_its_ids(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(in_place, "_DOCUMENTS_A_SHARD", 1)
    index = write_pair(tmp_path / "a", [[[1, -2 if n == 50 else 2]] for n in range(300)], "int32").with_suffix(".idx")
    index.write_bytes(patched(34 + 4 * 7, b"\3")(index.read_bytes()))
    ran = cli("check", index)
    assert (ran.status, "sequence 7, of length 3" in ran.err, "document 50 has the negative id -2" in ran.err) == (
        1,
        1,
        1,
    )
    with pytest.raises(sb.DataError, match="sequence 7, of length 3"):
        sb.Loader(sb.open_store(index), sb.Packed(8))


def test_the_commands_take_an_index(tmp_path, cli):
    index = write_pair(tmp_path / "a", DOCUMENTS).with_suffix(".idx")
    assert cli("plan", index, "--pack", 4, "--json").json["steps"] == 3
    assert cli("show", index, "--json").json["tokens"] == 10
    assert cli("show", index, "--sample", 1, "--json").json["tokens"] == [8, 9, 10]
    assert "is ok: 3 samples" in cli("check", index).out
    assert cli("export", index, "-o", tmp_path / "b", "--format", "megatron").status == 0
    assert ids_of(sb.Tokens.from_megatron(tmp_path / "b")) == joined(DOCUMENTS)
    assert "--overwrite" in cli("export", index, "-o", tmp_path / "b", "--format", "megatron").err
    assert "a.bin: there is no such file" in (index.with_suffix(".bin").unlink() or cli("show", index)).err


def test_an_export_that_would_lose_the_loss_mask_is_refused(tmp_path):
    data = sb.Tokens.build([[-3, 4, 70_000]], tmp_path / "store")
    with pytest.raises(ValueError, match="cannot say which tokens carry no loss; export as 'jsonl'"):
        data.export(tmp_path / "out", format="megatron")
    data.export(tmp_path / "out.jsonl", format="jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["labels"] == [-100, 4, 70_000]
    assert not (tmp_path / "out.bin").exists()


@pytest.mark.parametrize(
    ("given", "fix"), [("a.idx", "megatron"), ("a.bin", "megatron"), (".", "megatron"), ("b.bin", "bin")]
)
def test_a_build_says_that_token_files_need_none(tmp_path, cli, given, fix):
    (folder := tmp_path / "in").mkdir()
    write_pair(folder / "a", DOCUMENTS)
    np.arange(50, 500, dtype=np.uint16).tofile(folder / "b.bin")
    ran = cli("build", "tokens", folder / given, "-o", tmp_path / "store")
    assert (ran.status, f"sb.Tokens.from_{fix}(" in ran.err) == (1, True)


BARE = [[3, 4, 9], [9], [300, 9], [5, 6]]


def write_bare(path, dtype="uint16", header=b""):
    path.write_bytes(header + np.concatenate(BARE).astype(dtype).tobytes())
    return path


def test_bare_ids_are_scanned_once(tmp_path):
    path = write_bare(tmp_path / "train.bin")
    data = sb.Tokens.from_bin(path, dtype="uint16", eos=9)
    assert (ids_of(pickle.loads(pickle.dumps(data))), data.max_id, data.pad_id) == (BARE, 300, 9)
    saved = (tmp_path / "train.bin.offsets").stat()
    assert sb.Tokens.from_bin(path, dtype="uint16", eos=9).fingerprint == data.fingerprint
    assert (tmp_path / "train.bin.offsets").stat().st_ino == saved.st_ino
    assert ids_of(sb.Tokens.from_bin(path, dtype="uint16", eos=300)) == [[3, 4, 9, 9, 300], [9, 5, 6]]


def test_a_change_between_the_probes_is_seen_by_its_time(tmp_path):
    ids, path = np.full(1 << 20, 7, np.uint16), tmp_path / "train.bin"
    ids[-1] = 9
    ids.tofile(path)
    before = sb.Tokens.from_bin(path, dtype="uint16", eos=9, index=tmp_path / "elsewhere/index").fingerprint
    ids[5000] = 9
    ids.tofile(path)
    os.utime(tmp_path / "elsewhere/index", (0, 0))
    after = sb.Tokens.from_bin(path, dtype="uint16", eos=9, index=tmp_path / "elsewhere/index")
    assert (after.sizes()[0], after.fingerprint != before) == (5001, True)


def test_saved_offsets_of_version_1_are_used(tmp_path):
    path, index = write_bare(tmp_path / "train.bin"), shutil.copy(FIXTURES / "format-1.offsets", tmp_path)
    saved = Path(index).stat()
    data = sb.Tokens.from_bin(path, dtype="uint16", eos=9, index=index)
    assert (ids_of(data), Path(index).stat().st_ino, data.fingerprint) == (
        BARE,
        saved.st_ino,
        "e69be31bfde48b7adf977e86417021ce",
    )


@pytest.mark.parametrize("documents", [[[9, 3], [9, 4, 5]], [[9, 3, 4]], [[3], [9]]])
def test_llm_cs_documents_start_at_the_separator_and_its_count_is_checked(tmp_path, documents):
    ids = np.concatenate(documents).astype(np.uint16)
    content = struct.pack("<3i", 20240520, 1, len(ids)).ljust(1024, b"\0") + ids.tobytes()
    (path := tmp_path / "a.bin").write_bytes(content[:-2])
    with pytest.raises(sb.DataError, match=f"but its header says {len(ids)}; copy it again"):
        sb.Tokens.from_bin(path, dtype="uint16", eos=9)
    path.write_bytes(content)
    assert ids_of(sb.Tokens.from_bin(path, dtype="uint16", eos=9)) == documents


def test_llm_cs_file_keeps_the_documents_of_an_earlier_releases_index(tmp_path):
    write_bare(plain := tmp_path / "plain.bin")
    write_bare(path := tmp_path / "a.bin", header=struct.pack("<3i", 20240520, 1, 8).ljust(1024, b"\0"))
    earlier, today = (sb.Tokens.from_bin(each, dtype="uint16", eos=9).fingerprint for each in (plain, path))
    head = Path(f"{path}.offsets").read_bytes()[:512]
    head = json.dumps({key: value for key, value in json.loads(head).items() if key != "eos_leads"})
    Path(f"{path}.offsets").write_bytes(head.ljust(512).encode() + Path(f"{plain}.offsets").read_bytes()[512:])
    with pytest.warns(sb.DataWarning, match="start a token late; for a new run, remove it"):
        data = sb.Tokens.from_bin(path, dtype="uint16", eos=9)
    assert ids_of(data) == BARE and data.fingerprint == earlier != today


def test_headers_of_numpy_and_llm_c_are_not_read_as_ids(tmp_path):
    np.save(tmp_path / "a.npy", np.concatenate(BARE).astype(np.uint32))
    write_bare(tmp_path / "b.bin", header=struct.pack("<3i", 20240520, 1, 8).ljust(1024, b"\0"))
    assert ids_of(sb.Tokens.from_bin(tmp_path / "a.npy", dtype="uint32", eos=9)) == BARE
    assert ids_of(sb.Tokens.from_bin(tmp_path / "b.bin", dtype="uint16", eos=9)) == [[3, 4], [9], [9, 300], [9, 5, 6]]
    with pytest.raises(sb.DataError, match="its header says that it holds uint32, not uint16"):
        sb.Tokens.from_bin(tmp_path / "a.npy", dtype="uint16", eos=9)


def test_bad_bare_ids_are_refused_by_name(tmp_path):
    path = write_bare(tmp_path / "train.bin")
    with pytest.raises(sb.DataError, match=r"train\.bin: has no EOS: none of its 8 ids is 50256"):
        sb.Tokens.from_bin(path, dtype="uint16", eos=50256)
    with pytest.raises(ValueError, match="dtype must be an integer type"):
        sb.Tokens.from_bin(path, dtype="float16", eos=9)
    with pytest.raises(sb.DataError, match="is not a file of offsets, and would be replaced"):
        sb.Tokens.from_bin(path, dtype="uint16", eos=9, index=path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(sb.DataError, match=r"train\.bin: its 15 bytes are not a whole number of uint16 ids"):
        sb.Tokens.from_bin(path, dtype="uint16", eos=9)
    assert [file.name for file in tmp_path.iterdir()] == ["train.bin"]


def test_ids_that_are_wider_than_dtype_are_warned_of(tmp_path):
    np.arange(100, 300, dtype=np.uint32).tofile(tmp_path / "a.bin")
    with pytest.warns(sb.DataWarning, match="twice as wide as uint16"):
        sb.Tokens.from_bin(tmp_path / "a.bin", dtype="uint16", eos=150)
    with warnings.catch_warnings(action="error"):
        sb.Tokens.from_bin(tmp_path / "a.bin", dtype="uint32", eos=150)
