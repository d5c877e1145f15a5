import csv
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugbatch.core.problems import Problems
from snugbatch.inputs import delimited
from snugbatch.inputs.tables import read_rows
from tests.inputs.support import WAYS_TO_SAVE, json_lines, read, save

ROWS = [{"id": "1", "text": "größe, 2,5"}, {"id": "2", "text": 'say "hi"; go'}, {"id": "3", "text": "two\n\nlines"}]
cells = st.text(st.sampled_from('ab ",;\n\u2028é'), max_size=6)


def written(rows, header=("id", "text"), **options):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **options).writerows([header, *(row.values() for row in rows)])
    return file.getvalue()


def rows_and_problems(path, wanted=("id", "text")):
    problems = Problems()
    return list(read_rows(path, problems, wanted=wanted)), problems


def assert_reads_as(path, expected):
    rows, problems = rows_and_problems(path)
    assert ([row for _, row in rows], problems) == (expected, [])
    reading = read(path, texts=True)
    assert (reading.values, reading.problems) == ([row["text"] for row in expected], [])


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
    "json lines": json_lines({"ID": row["id"], "text": row["text"]} for row in ROWS),
    "json array": json.dumps(ROWS, indent=1),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["a.csv", "a.TSV"])
def test_a_table_in_any_form_reads_like_the_clean_one(tmp_path, form, name):
    assert_reads_as(save(tmp_path / name, FORMS[form]), ROWS)


def test_parquet_gives_rows_too(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert_reads_as(tmp_path / "a.parquet", ROWS)


def test_spaces_after_delimiters(tmp_path):
    path = save(tmp_path / "a.csv", 'id, text\n1, a\n2, "b, c"\n')
    assert_reads_as(path, [{"id": "1", "text": "a"}, {"id": "2", "text": "b, c"}])


@given(st.lists(st.tuples(cells, cells), max_size=8), st.sampled_from(",;\t"), st.integers(1, 3), st.integers(1, 400))
def test_whatever_the_csv_module_writes_is_read(folder, pairs, delimiter, group, part_bytes):
    rows = [{"text": first, "id": str(i), "more": second} for i, (first, second) in enumerate(pairs)]
    path = save(folder / "a.csv", written(rows, ("text", "id", "more"), delimiter=delimiter))
    reading = read(path, group=group, part_bytes=part_bytes)
    assert (reading.values, reading.problems) == (rows, [])
    assert all(count % group == 0 for count in reading.counts[:-1])
    assert reading.records == rows_and_problems(path)[0]


odd_cells = st.lists(st.sampled_from([*'aé ",\t\n\r\0\ufeff\u3000', '""', "id", "text"]), max_size=4).map("".join)
odd_rows = st.lists(odd_cells | odd_cells.map('"{}"'.format) | st.sampled_from(["id", "text"]), min_size=1, max_size=3)


@given(st.lists(odd_rows, max_size=12), st.sampled_from(",\t"), st.integers(1, 600))
def test_arrow_splits_only_rows_that_it_splits_as_we_would(folder, rows, delimiter, part_bytes):
    path = save(folder / "a.csv", "\n".join(map(delimiter.join, [["id", "text"], *rows])))
    fast = read(path, part_bytes=part_bytes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "ordinary_rows", lambda *_, **__: re.compile(b""))
        slow = read(path, part_bytes=part_bytes)
    assert (fast.records, fast.problems, fast.digests) == (slow.records, slow.problems, slow.digests)


def test_a_table_keeps_the_cuts_and_digests_that_released_stores_hold(tmp_path):
    rows = "".join(f'{i},"é, ""{i}""\r\nb"\r\n{i},"so" it is\n{i}\n\n{i},plain\n' for i in range(20_000))
    digests = read(save(tmp_path / "a.csv", f"id,text\n{rows}"), part_bytes=1 << 22, group=7).digests
    assert digests == [
        "8f5f33ddf85aad88f6216a8a8350b5de",
        "b679e241953c4088f557fd774a6b0e27",
        "34f75e5aad4c17617f286a9b0367451f",
    ]


def test_stray_quotes_in_tsv_are_text_and_join_no_rows(tmp_path):
    texts = ['"Hello," he said', '"Go on', "and on", 'to the end."', '5" tall', "a\rb", '"open']
    rows = [{"id": str(i), "text": text} for i, text in enumerate(texts)]
    assert_reads_as(save(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"{i}\t{t}\n" for i, t in enumerate(texts))), rows)


def test_a_single_column_needs_no_quotes(tmp_path):
    path = save(tmp_path / "a.csv", 'Sayings\ntext\nwell, well\nso, so\n"a, b"\ntext me, please\n')
    assert read(path, texts=True).values == ["well, well", "so, so", "a, b", "text me, please"]


def test_a_cell_that_spells_a_wanted_name_is_no_header(tmp_path):
    path = save(tmp_path / "a.csv", "type,body\ntext,a\ncode,b\ntext,c\n")
    assert [row["body"] for row in read(path).values] == read(path, texts=True, field="body").values == ["a", "b", "c"]


def test_a_cell_may_be_larger_than_the_csv_module_allows(tmp_path):
    rows = [{"id": "1", "text": "long, line\n" * 20_000}, {"id": "2", "text": "z" * 1_200_000}]
    assert_reads_as(save(tmp_path / "a.csv", written(rows)), rows)


def test_each_bad_row_is_named_and_the_rest_are_read(tmp_path):
    path = save(tmp_path / "a.csv", b'by,me\nid,text\n1,a\n2,b,c\n3\n4,\xe9\n5,"open\n6,f\n')
    reading = read(path, part_bytes=1)
    for rows, problems in [rows_and_problems(path), (reading.records, reading.problems)]:
        assert rows == [(3, {"id": "1", "text": "a"}), (8, {"id": "6", "text": "f"})]
        assert [problem.line for problem in problems] == [1, 4, 5, 6, 7]
        above, long, short, undecodable, unclosed = map(str, problems)
        assert "warning: 'by,me' is above the header" in above
        assert "'2,b,c' has 3 cells, but the header has 2 ('id', 'text'), parted by commas; put quotes" in long
        assert "'3' has 1 cell" in short
        assert "--encoding" in undecodable
        assert "a quote opens a cell and never closes it" in unclosed


def test_a_missing_header_is_one_problem(tmp_path):
    rows, (problem,) = rows_and_problems(save(tmp_path / "a.tsv", "a.jpg\ta cat\nb.jpg\ta dog\n"))
    assert rows == []
    assert "a.tsv:1: no column is called 'id' or 'text' (found: 'a.jpg', 'a cat'); start the file with" in str(problem)


def test_an_undecodable_header_points_to_the_encoding(tmp_path):
    _, problems = rows_and_problems(save(tmp_path / "a.csv", "größe;text\n1;a\n".encode("cp1252")))
    assert (problems[0].line, "--encoding" in problems[0].message) == (1, True)


def test_an_undecodable_line_within_a_cell_takes_its_row_with_it(tmp_path):
    rows, (problem,) = rows_and_problems(save(tmp_path / "a.csv", b'id,text\n1,"a\n\xe9\nb"\n2,c\n'))
    assert (rows, problem.line) == ([(5, {"id": "2", "text": "c"})], 3)


def test_of_two_columns_with_one_name_the_first_is_read_with_a_warning(tmp_path):
    rows, (problem,) = rows_and_problems(save(tmp_path / "a.csv", "text,text\na,b\n"))
    assert rows == [(2, {"text": "a"})]
    assert "warning: two columns are called 'text'" in str(problem)


def test_json_without_fields_is_a_problem(tmp_path):
    rows, (problem,) = rows_and_problems(save(tmp_path / "a.jsonl", '{"id": 1}\n\n[2]\n'))
    assert rows == [(1, {"id": 1})]
    assert "a.jsonl:3: [2] has no fields" in str(problem)
