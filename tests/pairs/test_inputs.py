import bz2
import gzip
import json
import lzma
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import snugbatch as sb
from tests.pairs.corpus import build, frames, sentences, texts_of, write

PAIRS = [("guten morgen", "good morning"), ("es regnet , leider", 'it "rains"'), ("süden", "south")]
SOURCE, TARGET = ([pair[side] for pair in PAIRS] for side in (0, 1))


def failure(make):
    with pytest.raises(sb.DataError) as caught:
        make()
    return caught.value


def places(problems):
    return [(problem.file.rpartition("/")[2], problem.line) for problem in problems]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip("\n").encode(),
        lambda text: (text + "\n \n").encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: lzma.compress(text.encode()),
        lambda text: bz2.compress(text.encode()),
    ],
)
def test_one_side_as_people_save_it_gives_the_clean_pairs(tmp_path, save):
    assert texts_of(build(tmp_path, save("\n".join(SOURCE) + "\n"), TARGET)) == PAIRS


def test_only_lf_ends_a_line(tmp_path):
    source = ["a\u2028b", "c\rd", "e\x85f\x0cg"]
    data = build(tmp_path, source, ["1", "2", "3"], source_tokenizer="bytes")
    assert texts_of(data) == list(zip(source, "123", strict=True))


def test_text_that_looks_like_json_or_a_table_stays_text(tmp_path):
    source = write(tmp_path / "a.jsonl", ['{"text": "x"}', "a\tb"])
    data = sb.Pairs.build(source, source, tmp_path / "store")
    assert texts_of(data) == [('{"text": "x"}',) * 2, ("a b",) * 2]


def test_a_code_page_is_named_and_can_be_given(tmp_path):
    source = "".join(f"{line}\n" for line in SOURCE).encode("cp1252")
    error = failure(lambda: build(tmp_path, source, TARGET))
    assert places(error.problems) == [("train.src", 3)]
    assert "--encoding" in str(error)
    assert texts_of(build(tmp_path, source, TARGET, encoding="cp1252")) == PAIRS


def test_lines_blank_on_both_sides_are_passed_over(tmp_path):
    data = build(tmp_path, ["", "a", " ", "b"], ["\t", "x", "", "y"])
    assert texts_of(data) == [("a", "x"), ("b", "y")]
    assert [data.place(i)[1] for i in range(2)] == [2, 4]
    assert data.problems == []


def test_all_bad_input_is_found_in_one_pass(tmp_path):
    source = b"0 a\nx b\n1 c\n\n9 e\n2 \xff\n3 g\n-1 h\n"
    target = ["a", "b", "", "d", "e", "f", "g", "h"]
    features = {0: frames(5), 1: frames(5), 2: frames(5), 3: frames(5) * float("nan")}
    error = failure(lambda: build(tmp_path, source, target, dialect="sltunet", features=features))
    expected = ["index 'x' is not a whole", "target is blank", "source is blank", "'9' is missing", "0xFF", "nan"]
    assert [line for _, line in places(error.problems)] == [2, 3, 4, 5, 6, 7]
    assert all(words in problem.message for words, problem in zip(expected, error.problems, strict=True))
    assert not (tmp_path / "store/manifest.json").exists()

    with pytest.warns(UserWarning, match="Skipped 6 bad records"):
        data = build(tmp_path, source, target, dialect="sltunet", features=features, skip_bad=True)
    assert texts_of(data) == [("a", "a"), ("h", "h")]
    assert data.problems == error.problems


@pytest.mark.parametrize("skip_bad", [False, True])
@pytest.mark.parametrize("longer", [0, 1])
def test_files_of_unequal_length_are_refused_with_both_counts(tmp_path, small_parts, skip_bad, longer):
    sides = [sentences(40), sentences(40)]
    sides[longer] = ["", *sentences(1199)]
    error = failure(lambda: build(tmp_path, *sides, skip_bad=skip_bad))
    name, other = ("train.src", "train.tgt")[:: -1 if longer else 1]
    assert places(error.problems) == [("train.src", 1), (name, 41)]
    assert f"has 1,200 lines, but {other} has 40" in str(error)
    assert "skip_bad" not in str(error)
    assert len((tmp_path / "store/problems.jsonl").read_text().splitlines()) == 2


def test_iterables_of_unequal_length_are_refused(tmp_path):
    error = failure(lambda: sb.Pairs.build(["a", "b"], iter(["x"]), tmp_path / "store", skip_bad=True))
    assert "the target ends after 1 text, and the other side goes on" in str(error)


def test_a_cut_off_archive_is_named(tmp_path):
    lines = [f"{line} {number}" for number, line in enumerate(sentences(20_000))]
    archive = gzip.compress("".join(f"{line}\n" for line in lines).encode(), 1)
    error = failure(lambda: build(tmp_path, lines, archive[: len(archive) // 2], skip_bad=True))
    assert [place[0] for place in places(each for each in error.problems if "cut off" in each.message)] == ["train.tgt"]


def test_an_endless_line_is_refused(tmp_path, monkeypatch, small_parts):
    monkeypatch.setattr("snugbatch.core.limits.MAX_RECORD_BYTES", 1000)
    error = failure(lambda: build(tmp_path, gzip.compress(b"a\n" + b"z" * 10**6), ["x", "y"]))
    assert places(error.problems) == [("train.src", 2)]
    assert "longer than the limit" in str(error)


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 40)), max_size=30), st.booleans())
def test_lines_stay_paired_wherever_the_files_are_cut(tmp_path_factory, small_parts, lengths, last_line_end):
    pairs = [(f"s{i} " * a, f"t{i} " * b * bool(a)) for i, (a, b) in enumerate(lengths)]
    source = "\n".join(pair[0] for pair in pairs) + "\n" * last_line_end
    data = build(tmp_path_factory.mktemp("cut"), source.encode(), [pair[1] for pair in pairs])
    assert texts_of(data) == [(a.strip(), b.strip()) for a, b in pairs if a]
    assert [data.place(i)[1] for i in range(len(data))] == [i + 1 for i, (a, _) in enumerate(pairs) if a]


def table(header, delimiter):
    quoted = [[f'"{cell.replace(chr(34), 2 * chr(34))}"' for cell in pair] for pair in PAIRS]
    return [*header, *(delimiter.join(pair) for pair in (PAIRS if delimiter == "\t" else quoted))]


def records(make):
    return [json.dumps(make(*pair)) for pair in PAIRS]


@pytest.mark.parametrize(
    ("name", "lines", "fields"),
    [
        ("a.tsv", table([], "\t"), None),
        ("a.tsv", [f"{line}\t" for line in table([], "\t")], None),
        ("a.txt", table([], "\t"), None),
        ("a.tsv", table(["source\ttarget"], "\t"), None),
        ("a.tsv", table(["de\ten"], "\t"), None),
        ("a.tsv", table(["de_DE\teng_Latn"], "\t"), None),
        ("a.tsv", table(["Sentence 1\tSentence 2"], "\t"), None),
        ("a.tsv", ["no\tGerman text\tEnglish", *(f"{i}\t{a}\t{b}" for i, (a, b) in enumerate(PAIRS))], (2, 3)),
        ("a.tsv", ["answer\tquestion", *(f"{b}\t{a}" for a, b in PAIRS)], ("question", "answer")),
        ("a.tsv", ["\tid\tde\ten", *(f"0\t7\t{a}\t{b}" for a, b in PAIRS)], None),
        ("a.jsonl", records(lambda a, b: {"translation": b, "id": 7, "gloss": a}), None),
        ("a.csv", table([], ","), None),
        ("a.CSV", table(["My corpus", "", "Source;Target"], ";"), None),
        ("a.csv", table(["left,right"], ","), ("LEFT", "right")),
        ("a.tsv", [f"{b}\tCC-BY\t{a}" for a, b in PAIRS], (3, 1)),
        ("a.tsv", ["id\tTGT\tSRC", *(f"7\t{b}\t{a}" for a, b in PAIRS)], None),
        ("a.jsonl", records(lambda a, b: {"target": b, "source": a}), None),
        ("a.jsonl", records(lambda a, b: [a, b]), None),
        ("a.jsonl", records(lambda a, b: {"translation": {"en": b, "de": a}}), ("de", "en")),
        ("a.json", [json.dumps([{"src": a, "tgt": b} for a, b in PAIRS], indent=1)], None),
    ],
)
def test_one_file_holds_both_sides(tmp_path, name, lines, fields):
    data = sb.Pairs.build(write(tmp_path / name, lines), None, tmp_path / "store", fields=fields)
    assert texts_of(data) == PAIRS
    assert data.problems == []


@pytest.mark.parametrize("form", ["folder", "pattern", "list"])
def test_many_tables_are_read_in_order_and_positions_run_on(tmp_path, form):
    (folder := tmp_path / "data").mkdir()
    for name, pairs in [("a", PAIRS[:2]), ("b", PAIRS[2:])]:
        pq.write_table(pa.Table.from_pylist([{"src": a, "tgt": b} for a, b in pairs]), folder / f"{name}.parquet")
    given = {"folder": folder, "pattern": f"{folder}/*.parquet", "list": sorted(folder.iterdir())}[form]
    assert texts_of(sb.Pairs.build(given, None, tmp_path / "store")) == PAIRS
    data = sb.Pairs.build(given, None, tmp_path / "signs", features=[frames(9, mark) for mark in range(3)])
    assert [pair["features"][0, 0] for pair in data] == [0, 1, 2]


def test_a_first_row_that_may_be_a_header_in_unknown_words_is_pointed_out(tmp_path):
    path = write(tmp_path / "a.tsv", [*table(["Quelle\tZiel"], "\t")[:3], "a b\tc d"])
    assert sb.Pairs.build(path, None, tmp_path / "store").summary()["guesses"] == {
        "the table's first row is a pair; if it is a header, pass header=True (--header)": 4
    }
    for fields, length in [(("Quelle", "Ziel"), 3), ((1, 2), 4)]:
        data = sb.Pairs.build(path, None, tmp_path / str(length), fields=fields)
        assert (len(data), data.problems) == (length, [])


def test_a_word_list_has_no_header(tmp_path):
    words = [("text", "Text"), ("question", "Frage"), ("no", "nein"), ("input", "Eingabe")]
    data = sb.Pairs.build(write(tmp_path / "a.tsv", map("\t".join, words)), None, tmp_path / "store")
    assert (texts_of(data), data.problems) == (words, [])


def test_json_has_no_order_to_tell_two_languages_by_and_says_so_once(tmp_path):
    path = write(tmp_path / "a.jsonl", records(lambda a, b: {"translation": {"de": a, "en": b}}) * 100)
    error = failure(lambda: sb.Pairs.build(path, None, tmp_path / "store"))
    assert places(error.problems) == [("a.jsonl", None)]
    assert "but found 'de', 'en'; name the source's and the target's with --fields" in str(error)


def test_bad_records_are_named_by_line(tmp_path, small_parts):
    good = '{"source": "a", "target": "b"}'
    bad = ['{"source": "a"', '{"source": "a", "target": null}', '{"source": 7, "target": "b"}', '{"en": "a"}', "7"]
    path = write(tmp_path / "a.jsonl", [*[good] * 20, *bad, '{"source": "\\ud800", "target": "b"}'])
    error = failure(lambda: sb.Pairs.build(path, None, tmp_path / "store"))
    assert places(error.problems) == [("a.jsonl", line) for line in range(21, 27)]
    expected = ["JSON", "target is blank", "source is 7, not a string", "--fields", "not a pair", "U+D800"]
    assert all(words in problem.message for words, problem in zip(expected, error.problems, strict=True))


@pytest.mark.parametrize(
    ("lines", "advice"),
    [(["a\tb\tc", "d\te\tf"], "--fields 1,2"), (["id\ttext", "1\ta"], "--fields"), (["a", "b"], "as a second file")],
)
def test_a_table_whose_sides_are_unclear_says_how_to_name_them(tmp_path, lines, advice):
    with pytest.raises(sb.DataError, match=rf"a\.tsv:1: expected the columns 'source', 'target'.*{advice}"):
        sb.Pairs.build(write(tmp_path / "a.tsv", lines), None, tmp_path / "store")


def test_a_leading_number_is_kept_unless_it_is_to_be_stripped(tmp_path):
    sides = ["9 20 grad", "2", "-1 3a b"], ["20 grad", "nebel", "7 c"]
    kept = build(tmp_path, *sides, dialect="sltunet")
    stripped = build(tmp_path, *sides, dialect="sltunet", strip_number=True, out="stripped")
    assert texts_of(kept) == [("20 grad", "20 grad"), ("", "nebel"), ("3a b", "7 c")]
    assert texts_of(stripped) == [("grad", "grad"), ("", "nebel"), ("3a b", "c")]
    assert [pair["feature_key"] for pair in stripped] == [9, 2, -1]


def test_a_name_in_the_other_unicode_form_is_found(tmp_path):
    write(tmp_path / unicodedata.normalize("NFD", "süd.tsv"), table([], "\t"))
    assert texts_of(sb.Pairs.build(tmp_path / "süd.tsv", None, tmp_path / "store")) == PAIRS


def test_empty_input_gives_an_empty_epoch(tmp_path):
    data = build(tmp_path, [], [], features={})
    assert data.sizes().shape == (0, 3)
    assert list(sb.Loader(data, sb.Padded(8), workers=0)) == []


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dialect": "moses"}, ValueError, "dialect must be one of 'plain', 'sltunet'"),
        ({"fields": "en,de"}, ValueError, "fields must name"),
        ({"fields": ("en", "de")}, ValueError, "pass target=None"),
        ({"features": 7}, TypeError, "features must be"),
        ({"features": "absent.h5"}, FileNotFoundError, "absent.h5"),
        ({"feature_dtype": "float16"}, ValueError, "needs features"),
        ({"features": {}, "feature_dtype": "int8"}, ValueError, "must be one of 'float16'"),
        ({"source_vocab": 7}, TypeError, "source_vocab must be"),
        ({"target_tokenizer": "bytes", "target_vocab": ["a"]}, ValueError, "leave out target_vocab"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        build(tmp_path, SOURCE, TARGET, **options)
    assert not (tmp_path / "store").exists()
