import math
import shutil
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import snugbatch as sb
from snugbatch.fields.line_reader import LineScale
from snugbatch.storage.store import Store
from tests.images.pictures import encoded, halves, scene, write_files

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")


def pairs(data):
    return [(line["path"], line["label"]) for line in data]


@given(st.integers(1, 5000), st.integers(1, 200), st.sampled_from([32, 48]), st.sampled_from([1, 8, 10]))
def test_the_width_rule(width, height, target, step):
    expected = min(max(math.ceil(int(target * width / height) / step) * step, 32), 512)
    assert LineScale(target, 32, 512, step).width(width, height) == expected


def test_exif_applies_to_both_the_width_and_the_pixels(build, tmp_path):
    write_files(tmp_path, {"turned.jpg": encoded(halves(40, 120), "JPEG", 6)})
    data = build("turned.jpg\tx")
    assert data.sizes().tolist() == [100]
    assert data.image(0).getpixel((50, 2)) < (9, 9, 9) < (250, 250, 250) < data.image(0).getpixel((50, 30))


def test_squeezed_lines_are_counted(build):
    data = build("a.png\tx\nb.png\ty\nc.png\tz", max_width=99)
    assert data.sizes().tolist() == [40, 99, 99]
    assert (data.squeezed.tolist(), data.select([2, 0]).squeezed.tolist(), data.summary()["squeezed"]) == (
        [1, 2],
        [0],
        2,
    )
    assert not len(build("b.png\ty", out="fits", max_width=100).squeezed)


def test_no_line_is_squeezed_unless_that_is_asked(build, tmp_path):
    write_files(tmp_path, {"wide.png": halves(1400, 32)})
    data = build("wide.png\tx")
    assert data.sizes().tolist() == [1400] and not len(data.squeezed)


def test_a_format_1_store_that_had_the_old_default_was_read_as_today(build):
    old = Store(Path(__file__).parents[1] / "fixtures/stores/format-1/lines").manifest
    scale = {name: old.options[name] for name in ("height", "min_width", "multiple_of")}
    today = {limit: build("a.png\tx", out=str(limit), max_width=limit, **scale) for limit in (None, 512, 600)}
    assert [old.was_read_as(data._store.manifest) for data in today.values()] == [True, True, False]


CLEAN = 'dữ/x.png\tHà "Nội"\na.png\t"so", he said\n'


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n", " \t\n").rstrip("\n"),
        CLEAN.replace("/", "\\"),
        unicodedata.normalize("NFD", CLEAN),
        f"Images, labels, May\t\n\nImage path\tLabel\n{CLEAN}",
        'file_name;text\ndữ/x.png;"Hà ""Nội"""\n;\na.png; "so", he said\n',
        'dữ/x.png,Hà "Nội"\na.png,"""so"", he said"\n',
        'id;Label;name;Image_Path;\n1;"Hà ""Nội""";x;dữ/x.png;\n2;"""so"", he said";y;a.png;\n',
        'dữ/x.png;"Hà ""Nội""";;\na.png;"""so"", he said";;\n',
        'dữ/x.png\t"Hà ""Nội"""\n"a.png"\t"""so"", he said"\n',
    ],
    ids="bom utf-16 crlf trailing backslash nfd header semicolons commas columns padded quoted".split(),  # noqa: SIM905
)
def test_annotations_as_people_save_them(build, tmp_path, saved):
    write_files(tmp_path, {"dữ/x.png": scene(64, 32)})
    assert pairs(build(saved)) == [("dữ/x.png", 'Hà "Nội"'), ("a.png", '"so", he said')]


def test_a_label_keeps_its_line_separators(build):
    assert pairs(build("b.png\tone\u2028two")) == [("b.png", "one\u2028two")]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (
            "a.png;x\nb.png;x;0.9",
            "labels.txt:2: 'b.png;x;0.9' has 3 cells, .* put quotes round each cell that holds a semicolon",
        ),
        ("a.png,x\nb.png", "labels.txt:2: 'b.png' has 1 cell"),
        ('path,label\na.png,"x\ny"', "labels.txt:2: .*the label .* has a line break"),
    ],
)
def test_no_stray_cell_becomes_part_of_a_label(build, saved, cause):
    with pytest.raises(sb.DataError, match=cause) as caught:
        build(saved)
    assert len(caught.value.problems) == 1


def test_a_legacy_code_page_needs_naming(build):
    with pytest.raises(sb.DataError, match=r"labels.txt:1: byte 0xE9 .* --encoding cp1252"):
        build(b"a.png\tcaf\xe9")
    assert build(b"a.png\tcaf\xe9", encoding="cp1252")[0]["label"] == "café"


@pytest.mark.parametrize("shard_bytes", [1, 30_000, 1 << 24])
def test_one_pass_names_every_bad_line(build, tmp_path, shard_bytes):
    write_files(tmp_path, {"cut.png": encoded(scene(64, 32))[:200], "text.png": "hello"})
    lines = {
        "gone.png\tx": "'gone.png' is missing",
        "a.png\tfirst": None,
        "a.png,x": "has 1 cell",
        "": None,
        "a.png\t": "the label is missing or empty",
        "\tx": "has no image",
        "a.png\tx\ty": "has 3 cells",
        "cut.png\tx": "the image is cut off",
        "text.png\t€": "'€' (U+20AC), which the alphabet lacks",
        "nul\0.png\tx": "is missing",
        "b.png\tlast": None,
    }
    with pytest.raises(sb.DataError) as caught:
        build("\n".join(lines), alphabet="afilrstx", shard_bytes=shard_bytes)
    expected = [(number, cause) for number, cause in enumerate(lines.values(), 1) if cause]
    for problem, (number, cause) in zip(caught.value.problems, expected, strict=True):
        assert (problem.file, problem.line) == (str(tmp_path / "labels.txt"), number)
        assert cause in problem.message
    data = build("\n".join(lines), alphabet="afilrstx", shard_bytes=shard_bytes, skip_bad=True)
    assert pairs(data) == [("a.png", "first"), ("b.png", "last")]
    assert [data.place(index)[1] for index in range(2)] == [2, 11]


def test_paths_start_at_root_and_the_store_needs_no_image_afterwards(build, tmp_path):
    write_files(tmp_path, {"elsewhere/x.png": scene(64, 32)})
    store = build("x.png\tx", root=tmp_path / "elsewhere").path
    shutil.rmtree(tmp_path / "elsewhere")
    data = sb.Lines(store, layout="vietocr", transform=lambda image, seed: image)
    (batch,) = sb.Loader(data, sb.Padded(batch_size=1), workers=0)
    assert batch["filenames"] == [str(tmp_path / "elsewhere/x.png")]


def test_a_stale_store_is_never_reused(build, tmp_path):
    build("a.png\tx\nlate.png\ty", skip_bad=True)
    assert sb.Lines.build(tmp_path / "labels.txt", tmp_path / "store", skip_bad=True).built.unchanged
    for files, changed in [({"late.png": scene(9, 9)}, "late.png"), ({"a.png": scene(9, 9)}, "a.png")]:
        with pytest.raises(sb.DataError, match=f"{changed}: this input changed"):
            sb.Lines.build(write_files(tmp_path, files) / "labels.txt", tmp_path / "store", skip_bad=True)
    with pytest.raises(sb.DataError, match=r"labels.txt: this input changed"):
        build("a.png\tz")
    with pytest.raises(sb.DataError, match=r"changed from {'height': 32,.* to {'height': 48,"):
        build("a.png\tx", height=48)


def test_an_image_that_changes_after_it_was_read_is_named(build, tmp_path, monkeypatch):
    def edit_and_resize(*arguments, **options):
        write_files(tmp_path, {"b.png": other})
        return resize(*arguments, **options)

    other, resize = encoded(scene(9, 9)), Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", edit_and_resize)
    with pytest.raises(sb.DataError, match=r"b.png: changed while the build was reading it"):
        build("b.png\ty", jobs=1)


def test_a_new_line_rebuilds_only_its_shard(build, tmp_path):
    write_files(tmp_path, {f"{number}.png": scene(9, 9) for number in range(40)})
    annotations = "".join(f"{number}.png\tz\n" for number in range(40))
    shards = build(annotations, shard_bytes=40_000).built.new_shards
    grown = build(f"a.png\tzz\n{annotations}", shard_bytes=40_000, overwrite=True)
    assert shards > 4
    assert grown.built.kept_shards >= shards - 1
    assert (grown[40]["ids"].tolist(), grown.place(40)[1]) == ([1, 4, 2], 41)


def test_wrong_inputs_and_options(build, tmp_path):
    with pytest.warns(sb.DataWarning, match="the store has no samples"):
        build("\n", out="empty")
    (tmp_path / "labels.txt").unlink()
    with pytest.raises(sb.DataError, match=r"as NAME.gt.txt; give their annotation file"):
        sb.Lines.build(tmp_path, tmp_path / "store")
    with pytest.raises(FileNotFoundError):
        sb.Lines.build(tmp_path / "absent.txt", tmp_path / "store")
    with pytest.raises(sb.DataError, match="typo: there is no such folder; give --root"):
        build("a.png\tx", root=tmp_path / "typo", skip_bad=True)
    with pytest.raises(ValueError, match="min_width 600 is above max_width 512"):
        build("a.png\tx", min_width=600, max_width=512)
    with pytest.raises(ValueError, match="normalize must be one of 'NFC'"):
        build("a.png\tx", normalize="nfc")


def test_commands(build, tmp_path, cli):
    train, store = build("a.png\tab [x]\nb.png\tb\n", out="train"), tmp_path / "store"
    command = ["build", "lines", tmp_path / "labels.txt", "-o", store, "--max-width", 64, "--normalize", "none"]
    assert cli(*command, "--alphabet", "ab").status == 1
    assert cli(*command, "--alphabet", "ab", "--alphabet-from", train.path).status == 2
    built = cli(*command, "--alphabet-from", train.path, "--json")
    assert (built.json["samples"], built.json["alphabet"]) == (2, train.alphabet)
    assert "Squeezed 1 line to a width of 64" in built.err
    stats = cli("plan", store, "--batch-size", 2, "--same-size", "--json").json
    assert (stats["steps"], stats["squeezed"]) == (2, 1)
    assert "ab [x]" in cli("show", store, "--sample", 0).out
    assert cli("check", store).status == 0
    assert cli("export", store, "--format", "vietocr", "-o", tmp_path / "lmdb").status == 0
    assert cli("build", "lines", tmp_path / "lmdb", "-o", tmp_path / "again", "--json").json["samples"] == 2
    assert cli("export", store, "--format", "jsonl", "-o", tmp_path / "out.jsonl").status == 0
    assert (tmp_path / "out.jsonl").read_text().endswith('{"path": "b.png", "label": "b"}\n')
