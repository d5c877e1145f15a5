import csv
import io
import pickle
import tracemalloc
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.core.findings import Findings
from snugbatch.core.problems import DataError
from snugbatch.inputs.delimited import TableSource
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.listing import entries_of
from snugbatch.inputs.sources import Reading
from tests.inputs.support import WAYS_TO_SAVE, save

ROWS = [{"id": "1", "text": "größe, 2,5"}, {"id": "2", "text": 'say "hi"; go'}, {"id": "3", "text": "two\n\nlines"}]
cells = st.text(st.sampled_from('ab ",;\n\u2028é'), max_size=6)


def written(rows, header=("id", "text"), **options):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **options).writerows([header, *(row.values() for row in rows)])
    return file.getvalue()


def source_of(path, keys=("id", "text"), **options):
    return TableSource(InputFile(path, path.name), Reading(keys=keys, **options))


def rows_and_problems(path, **options):
    found = Findings()
    rows = [(entry.line, entry.record) for entry in entries_of(source_of(path, **options), found)]
    return rows, sorted(found.problems, key=lambda problem: problem.line)


def assert_reads_as(path, expected, **options):
    rows, problems = rows_and_problems(path, **options)
    named = [{key.lower(): cell for key, cell in row.items() if not key.startswith("__")} for _, row in rows]
    assert (named, problems) == (expected, [])


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_table_saved_in_any_way_reads_like_the_clean_one(tmp_path, way):
    assert_reads_as(save(tmp_path / "a.csv", WAYS_TO_SAVE[way](written(ROWS))), ROWS)


FORMS = {
    "semicolons": written(ROWS, delimiter=";"),
    "tabs": written(ROWS, delimiter="\t"),
    "bars": written(ROWS, delimiter="|"),
    "all quoted": written(ROWS, quoting=csv.QUOTE_ALL),
    "names in another case": written(ROWS, (" ID", "Text ")),
    "title": "My captions\n\n" + written(ROWS),
    "padded title": "Text;\n;\n" + written(ROWS, delimiter=";"),
    "delimiter hint": "sep=;\n" + written(ROWS, delimiter=";"),
    "blank rows": "\n" + written(ROWS[:1]) + "\n,\n" + written(ROWS[1:]) + ",\n",
    "spare delimiters": written([row | {"": ""} for row in ROWS], ("id", "text", "")),
    "index column": written([{"": "0"} | row for row in ROWS], ("", "id", "text")),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["a.csv", "a.TSV"])
def test_a_table_in_any_form_reads_like_the_clean_one(tmp_path, form, name):
    assert_reads_as(save(tmp_path / name, FORMS[form]), ROWS)


def test_spaces_after_delimiters(tmp_path):
    path = save(tmp_path / "a.csv", 'id, text\n1, a\n2, "b, c"\n')
    assert_reads_as(path, [{"id": "1", "text": "a"}, {"id": "2", "text": "b, c"}])


@given(st.lists(st.tuples(cells, cells), max_size=8), st.sampled_from(",;\t"), st.integers(1, 3), st.integers(1, 400))
def test_whatever_the_csv_module_writes_is_read(folder, pairs, delimiter, group, shard_bytes):
    rows = [{"text": first, "id": str(i), "more": second} for i, (first, second) in enumerate(pairs)]
    path = save(folder / "a.csv", written(rows, ("text", "id", "more"), delimiter=delimiter))
    assert_reads_as(path, rows, group=group, shard_bytes=shard_bytes)
    source = source_of(path, group=group, shard_bytes=shard_bytes)
    chunks = [pickle.loads(pickle.dumps(chunk)) for chunk in source.chunks()]
    blocks = [chunk.read() for chunk in chunks]
    assert all(len(block) % group == 0 for block in blocks[:-1])
    assert sum(chunk.size for chunk in chunks) == source.size
    texts = [text for block in blocks if len(block) for text in block.column("text").to_pylist()]
    assert texts == [first for first, _ in pairs]


def test_a_digest_follows_the_cells_and_not_how_they_were_saved(tmp_path):
    def digests(content):
        return [chunk.digest() for chunk in source_of(save(tmp_path / "a.csv", content)).chunks()]

    assert digests("id,text\n1,ab\n") == digests('id,text\r\n"1",ab')
    others = ["id,text\n1,ab\n", "id,text\n1a,b\n", "text,id\n1,ab\n", "id,text\n\n1,ab\n", "id,text\n1,ab\n2\n"]
    others.append("id;text\n1;ab\n")  # Among semicolons, a point may mark thousands.
    assert len({digest for content in others for digest in digests(content)}) == len(others)


@pytest.mark.parametrize(
    "edited", ["1,ab\n2,cx\n", "1,abc\n2,d\n", "1,cd\n2,ab\n"], ids=["changed", "moved", "swapped"]
)
def test_an_edit_that_keeps_a_tables_length_is_noticed(tmp_path, edited):
    path = save(tmp_path / "a.csv", "id,text\n1,ab\n2,cd\n")
    build = partial(sb.Tokens.build, path, tmp_path / "store", tokenizer="bytes", eos=False)
    build()
    save(path, f"id,text\n{edited}")
    with pytest.raises(DataError, match=r"a\.csv: this input changed"):
        build()
    texts = [bytes(sample["tokens"].tolist()).decode() for sample in build(overwrite=True)]
    assert texts == [line[2:] for line in edited.split()]


def test_stray_quotes_in_tsv_are_text_and_join_no_rows(tmp_path):
    texts = ['"Hello," he said', '"Go on', "and on", 'to the end."', '5" tall', "a\rb", '"open']
    rows = [{"id": str(i), "text": text} for i, text in enumerate(texts)]
    assert_reads_as(save(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"{i}\t{t}\n" for i, t in enumerate(texts))), rows)


def test_a_single_column_needs_no_quotes(tmp_path):
    path = save(tmp_path / "a.csv", 'Sayings\ntext\nwell, well\nso, so\n"a, b"\ntext me, please\n')
    assert_reads_as(path, [{"text": text} for text in ["well, well", "so, so", "a, b", "text me, please"]])


def test_a_cell_that_spells_a_wanted_name_is_no_header(tmp_path):
    path = save(tmp_path / "a.csv", "type,body\ntext,a\ncode,b\ntext,c\n")
    assert [row["body"] for _, row in rows_and_problems(path)[0]] == ["a", "b", "c"]


def test_a_cell_may_be_larger_than_the_csv_module_allows(tmp_path):
    rows = [{"id": "1", "text": "long, line\n" * 20_000}, {"id": "2", "text": 'z"' * 600_000}]
    limit = csv.field_size_limit()
    assert_reads_as(save(tmp_path / "a.csv", written(rows)), rows)
    assert csv.field_size_limit() == limit


def test_each_bad_row_is_named_and_the_rest_are_read(tmp_path):
    path = save(tmp_path / "a.csv", b'by,me\nid,text\n1,a\n2,b,c\n3\n4,\xe9\n5,"open\n6,f\n')
    for rows, problems in [rows_and_problems(path), rows_and_problems(path, shard_bytes=1)]:
        assert rows == [(3, {"id": "1", "text": "a"}), (8, {"id": "6", "text": "f"})]
        assert [problem.line for problem in problems] == [1, 4, 5, 6, 7]
        above, long, short, undecodable, unclosed = map(str, problems)
        assert "warning: 'by,me' is above the header" in above
        assert "'2,b,c' has 3 cells, but the header has 2 ('id', 'text'), parted by commas; put quotes" in long
        assert "'3' has 1 cell" in short
        assert "--encoding" in undecodable
        assert "a quote opens a cell and never closes it" in unclosed


@pytest.mark.parametrize("has_header", [False, True])
def test_quotes_have_one_rule_with_or_without_a_header(tmp_path, has_header):
    path = save(tmp_path / "a.tsv", ("id\ttext\n" if has_header else "") + '1\t"Yes."\n2\t"No," he said\n3\tso\n')
    options = {"name_columns": lambda row: None if row[0] == "id" else ["id", "text"]}
    rows, (problem,) = rows_and_problems(path, **options)
    assert [row["text"] for _, row in rows] == ["Yes.", '"No," he said', "so"]
    assert (problem.line, problem.severity) == (1 + has_header, "warning")
    assert "took the quotes off cells in 1 row" in problem.message
    assert_reads_as(path, [row for _, row in rows], quotes=True, **options)
    rows[0][1]["text"] = '"Yes."'
    assert_reads_as(path, [row for _, row in rows], quotes=False, **options)


def test_rows_without_a_header_are_held_to_the_columns_that_were_named(tmp_path):
    path = save(tmp_path / "a.tsv", "a.png\tone\tnote\nb.png\ttwo\tnote\n")
    _, problems = rows_and_problems(path, name_columns=lambda _: ["image", "text"])
    assert ["has 3 cells, but a row should have 2" in problem.message for problem in problems] == [True, True]


def test_whoever_names_the_columns_may_refuse_the_table(tmp_path):
    def refuse(row):
        raise ValueError(f"{row} will not do")

    with pytest.raises(DataError, match=r"a\.csv:2: \['a', 'b'\] will not do"):
        rows_and_problems(save(tmp_path / "a.csv", "\na,b\n"), name_columns=refuse)


@pytest.mark.parametrize(
    ("start", "row", "rows", "words"),
    [("", "1,well, well\n", 300_000, "has 3 cells"), ('1,"open\n', "x\n", 2_000_000, "never closes")],
    ids=["stray commas", "unclosed quote"],
)
def test_a_table_of_bad_rows_is_refused_in_little_memory(tmp_path, start, row, rows, words):
    path = save(tmp_path / "a.csv", f"id,text\n{start}{row * rows}")
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=f"(?s)a.csv:2: .*{words}.*skipping bad rows would not help") as caught:
            rows_and_problems(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(caught.value.problems), peak < 100 << 20) == (10_001, True)


def test_an_undecodable_header_points_to_the_encoding(tmp_path):
    _, problems = rows_and_problems(save(tmp_path / "a.csv", "größe;text\n1;a\n".encode("cp1252")))
    assert (problems[0].line, "--encoding" in problems[0].message) == (1, True)


def test_an_undecodable_line_within_a_cell_takes_its_row_with_it(tmp_path):
    rows, (problem,) = rows_and_problems(save(tmp_path / "a.csv", b'id,text\n1,"a\n\xe9\nb"\n2,c\n'))
    assert (rows, problem.line) == ([(5, {"id": "2", "text": "c"})], 3)


def test_of_two_columns_with_one_name_the_first_is_read_with_a_warning(tmp_path):
    rows, (problem,) = rows_and_problems(save(tmp_path / "a.csv", "text,text\na,b\n"))
    assert rows == [(2, {"text": "a", "__2": "b"})]
    assert "warning: two columns are called 'text'" in str(problem)
