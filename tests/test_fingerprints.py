"""A store that is built again keeps its fingerprint, whatever the build has since learnt to say."""

import io
import json

import pytest
from PIL import Image

import snugbatch as sb

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")

Image.new("L", (40, 32)).save(_bitmap := io.BytesIO(), "BMP")
BMP = _bitmap.getvalue()
ROWS = "a cat\tun gato\nthe dog\tel perro\n" * 3
BUILDS = {
    "tokens": lambda file, out: sb.Tokens.build(file, out, tokenizer="bytes"),
    "pairs": lambda file, out: sb.Pairs.build(file, None, out, source_vocab=["a", "cat", "the", "dog"]),
    "lines": lambda file, out: sb.Lines.build(file, out),
    "images": lambda file, out: sb.Images.build(file.parent, out),
}
#: The kind, its files with the input first, and the fingerprint that the first release gave. Each has a warning.
WARNED = {
    "typed quotes in text": (
        "tokens",
        {"a.tsv": f'text\tid\n{ROWS}"Tea?""Yes."\t1\n'},
        "c2f5a42859b2a33fa2e1db57a2cfb3d2",
    ),
    "above the header": ("tokens", {"a.csv": "my,notes\nid,text\n1,a\n2,b\n"}, "abf0fa4c0b46a678a06e6b514267cfc8"),
    "a column twice": ("tokens", {"a.csv": "text,text\na,b\n"}, "5d5680dc48fa44e80c1cd619fba9013c"),
    "no target": (
        "tokens",
        {"a.jsonl": '{"input_ids": [5, 6], "labels": [-100, -100], "weight": 1}'},
        "85a30154d9d6ef8623d7e897fa114666",
    ),
    "a false meta": (
        "tokens",
        {"a.bin": '{"tokens": [5, 6]}\n', "a.bin.meta": "no"},
        "c4a8ad1f0b9681784ac4ee3e3712ce4c",
    ),
    "typed quotes in pairs": ("pairs", {"a.tsv": f'{ROWS}a cat\t"Yes."\n'}, "14d18664cda9bb25decacb02b8c82581"),
    "unknown, in a pair or a header": ("pairs", {"a.tsv": f"Satz\tfrase\n{ROWS}"}, "f6a1984097426e33785e0552b3cb138e"),
    "typed quotes in labels": (
        "lines",
        {"a.tsv": 'path\tlabel\na.bmp\tx\na.bmp\t"Yes."\n', "a.bmp": BMP},
        "297e5ff8df2ec7a44517ae64604d680c",
    ),
    "kept quotes": ("lines", {"a.txt": 'a.bmp\t"Yes, do"\n', "a.bmp": BMP}, "e2e72fdef3745e14fba91f7569cd6a14"),
    "no row": (
        "images",
        {"metadata.csv": "file_name,text\na.bmp,x\n", "a.bmp": BMP, "b.bmp": BMP},
        "51f08d4bd16ca263a00c8f3de2747ac3",
    ),
    "two lists": (
        "images",
        {"metadata.csv": "file_name,text\na.bmp,x\n", "metadata.jsonl": '{"file_name": "a.bmp"}', "a.bmp": BMP},
        "2ea49c657574772d56dd4a3a367dcb3e",
    ),
    "rows of several sorts": (
        "images",
        {
            "metadata.jsonl": '{"file_name": "a.bmp"}\n{"file_name": "b.bmp", "text": {}}',
            **dict.fromkeys(["a.bmp", "b.bmp", "c.bmp"], BMP),
        },
        "35fb90cd47266c0089a619dae285a672",
    ),
    "bad repeats": ("images", {"multiply.txt": "often", "a.bmp": BMP}, "133fe3fd761a88ad8a79cfe41bc8cf70"),
}


def built(name, folder, out="store"):
    kind, files, _ = WARNED[name]
    (inputs := folder / "inputs").mkdir(exist_ok=True)
    for file, content in files.items():
        (inputs / file).write_bytes(content if isinstance(content, bytes) else content.encode())
    return BUILDS[kind](inputs / next(iter(files)), folder / out)


@pytest.mark.parametrize("name", WARNED)
def test_a_store_with_warnings_gets_the_first_releases_fingerprint(name, tmp_path):
    data = built(name, tmp_path)
    assert data.problems
    assert data.fingerprint == data.summary()["fingerprint"] == WARNED[name][2]


@pytest.mark.parametrize("name", [name for name in WARNED if name.startswith("typed quotes")])
def test_a_reworded_warning_needs_no_overwrite_and_refuses_no_state(name, tmp_path, monkeypatch):
    first = built(name, tmp_path)
    next(iter(loader := sb.Loader(first, sb.Padded(batch_size=1), workers=0)))
    monkeypatch.setattr("snugbatch.inputs.quotes.QuotedCells.warning", lambda *_: "in other words")
    assert built(name, tmp_path).fingerprint == first.fingerprint
    fresh = built(name, tmp_path, "fresh")
    assert [problem.message for problem in fresh.problems] == ["in other words"]
    resumed = sb.Loader(fresh, sb.Padded(batch_size=1), workers=0)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert len(list(resumed)) == len(first) - 1


def test_other_samples_of_the_same_input_give_another_fingerprint(tmp_path, monkeypatch):
    def build(out):
        return sb.Records.build([{"class": 1, "id": 2}], tmp_path / out, fields={"class": sb.fields.Value()})

    first = build("first")
    monkeypatch.setattr(sb.fields.Value, "encode", lambda self, value: value + 1)
    second = build("second")
    assert (first[0]["class"], second[0]["class"]) == (1, 2)
    assert first.fingerprint != second.fingerprint
