import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugbatch.core import limits
from snugbatch.core.problems import Problems
from snugbatch.inputs.blocks import JsonBlock
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.jsontext import BrokenJsonError, parse_json
from snugbatch.inputs.opening import open_sources
from snugbatch.inputs.spans import as_array, find_records
from snugbatch.inputs.texts import plain_texts, string_table, texts_of
from tests.inputs import twins
from tests.inputs.support import WAYS_TO_SAVE, json_lines, read, save

RECORDS = [{"text": "größe"}, {"text": "a\u2028b", "n": [1, {"text": 2}]}, {"text": 'say "]", \\'}]
TEXTS = [record["text"] for record in RECORDS]

strings = st.text(st.sampled_from('ab"\\/[]{},:\n\t\0 é本😀\u2028'), max_size=6)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings | st.just("text"), inner, max_size=3),
    max_leaves=6,
)
objects = st.builds(lambda text, other: {"before": other, "text": text, "after": other}, strings, values)


def block_of(*lines):
    data = as_array("\n".join(lines).encode())
    starts, ends, numbers, line_count = find_records(data, "line")
    return JsonBlock(InputFile(None, "a"), numbers, line_count, data, starts, ends)


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_json_saved_in_any_way_reads_like_the_clean_file(tmp_path, way):
    for text in [json_lines(RECORDS), json.dumps(RECORDS, indent=2, ensure_ascii=False)]:
        reading = read(save(tmp_path / "a.jsonl", WAYS_TO_SAVE[way](text)))
        assert (reading.values, reading.problems) == (RECORDS, [])


@pytest.mark.parametrize(
    "name", ["a.json", "A.JSONL", "a.ndjson", "train.bin", "a.txt", "a.csv", "a.parquet", "a", "a.gz"]
)
@pytest.mark.parametrize(
    "content",
    [
        json_lines(RECORDS),
        "\n \n" + json_lines(RECORDS).replace("\n", "\n\n"),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=1),
    ],
    ids=["lines", "blank rows", "array", "indented array"],
)
def test_json_is_told_by_its_content(tmp_path, name, content):
    assert read(save(tmp_path / name, content), texts=True).values == TEXTS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("[1, 2]\n[3]\n", [[1, 2], [3]]),
        ("[1, 2]", [[1, 2]]),
        ("[[1, 2], [3]]", [[1, 2], [3]]),
        ('["a", "b"]\n', ["a", "b"]),
        ('[{"role": "user"}]\n[{"role": "tool"}]\n', [[{"role": "user"}], [{"role": "tool"}]]),
        ('{\n "a": 1\n}\n{\n "a": 2\n}{"a": 3}', [{"a": 1}, {"a": 2}, {"a": 3}]),
        ('{"a": 1,\n "b": 2}', [{"a": 1, "b": 2}]),
        ('[{"a": 1},\n]', [{"a": 1}]),
        ("[]", []),
    ],
)
def test_what_a_record_is(tmp_path, content, expected):
    reading = read(save(tmp_path / "a.json", content))
    assert (reading.values, reading.problems) == (expected, [])


def test_text_that_quotes_json_stays_text(tmp_path):
    for lines in [['{"text": "a"}', "is a record"], ["[1] A footnote"], ["{braces}"]]:
        assert read(save(tmp_path / "a.txt", "\n".join(lines))).values == lines
    assert read(save(tmp_path / "a.txt", '{"a": 1}'), document="file").values == ['{"a": 1}']


@given(st.lists(objects, max_size=8), st.sampled_from([None, 0, 2]), st.integers(1, 3), st.integers(1, 200))
def test_an_array_is_streamed_in_whole_groups(folder, records, indent, group, part_bytes):
    content = json.dumps(records, indent=indent, ensure_ascii=False)
    reading = read(save(folder / "a.json", content), group=group, part_bytes=part_bytes)
    assert (reading.values, reading.problems) == (records, [])
    assert all(count % group == 0 for count in reading.counts[:-1])
    assert reading.records == read(folder / "a.json").records


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        ('[\n{"a": 1},\n{"a": 2},\n', 3, "has no closing ']'; the file seems to be cut off"),
        ('[\n{"a": 1}]\n[{"a": 2}]', 2, "closes here, but more follows"),
        ('[\n{"a": 1},\n{\n"a": "lost\n},\n{"a": 2}]', 4, "broken JSON"),
        ('{"a": 1}\n{"a": [1,\n{"a": 2}', 2, "cut off, so complete or remove it"),
        ('{"a": [\n{"a": 1}\n{"a": 2}', 1, "cut off"),
        ('{"a": 1}\n{\'a\': 3}\n{"a": 2}', 2, "write it with json.dumps"),
        ('{"a": 1}\n{"a": 3} x\n{"a": 2}', 2, "column 10 of '{\"a\": 3} x': extra data; put each record on a line"),
        ('{"a": 1}\n' + "9" * 5000 + '\n{"a": 2}', 2, "thousands of digits"),
    ],
    ids=range(8),
)
def test_broken_json_is_named_and_the_rest_is_read(tmp_path, content, line, message):
    reading = read(save(tmp_path / "a.json", content))
    assert [value for value in reading.values if isinstance(value, dict)][:1] == [{"a": 1}]
    assert (reading.problems[0].line, message in reading.problems[0].message) == (line, True)


def test_each_record_without_text_is_a_problem(tmp_path):
    lines = [
        '{"Text": "a"}',
        '{"id": 1, "body": "b"}',
        '{"text": null}',
        "[1]",
        '{"text": "x\\ud83d"}',
        '"c"',
        '{"text": ""}',
    ]
    path = save(tmp_path / "a.jsonl", "\n".join(lines))
    reading = read(path, texts=True)
    assert reading.records == [(1, "a"), (6, "c"), (7, "")]
    assert [str(problem).split(";")[0] for problem in reading.problems] == [
        "a.jsonl:2: there is no field 'text' (found: 'id', 'body')",
        "a.jsonl:3: the field 'text' is None, not a string",
        "a.jsonl:4: the record is [1], not a string",
        "a.jsonl:5: 'x\\ud83d' has the lone surrogate U+D83D, which is half a character",
    ]
    assert read(path, texts=True, field="body").records == [(2, "b"), (6, "c")]


@given(st.lists(objects, min_size=1, max_size=4), st.booleans(), st.sampled_from([(",", ":"), (" ,\t", " : ")]))
def test_texts_are_what_the_parser_gives(records, escaped, separators):
    lines = [json.dumps(record, ensure_ascii=escaped, separators=separators) for record in records]
    assert list(texts_of(block_of(*lines), None, Problems()).records(Problems())) == [
        (number, twins.text_of_json(line, "text")) for number, line in enumerate(lines, 1)
    ]


def test_an_odd_record_slows_only_its_neighbours():
    plain = [json.dumps({"text": "a" * 1000, "meta": {"url": url}}) for url in [None, "b"] * 1100]
    block = block_of('{"text": 7}', *plain)
    assert 1000 < len(plain_texts(block, "text")[1]) < 2200
    texts = texts_of(block, None, problems := Problems())
    assert (list(texts.records(problems)), len(problems)) == ([(line, "a" * 1000) for line in range(2, 2202)], 1)


def test_plain_texts_leave_out_whatever_another_field_might_decide():
    for key in ["id", "tokens", "TOKENS", "token", "tokens2", "Input IDs", "input_ids", "to\u212aens", "meta"]:
        block = block_of('{"text": ""}', json.dumps({"text": key, key: {"tokens": 1}}))
        texts, numbers = plain_texts(block, "text", unless=["tokens", "input_ids"])
        is_plain = key in ("id", "token", "tokens2", "meta")
        assert (list(texts.records(Problems())), numbers.tolist()) == ([(2, key)] * is_plain, [1] * is_plain)
    for other, expected in [("id", [0, 2]), ("Tokens", [])]:
        block = next(open_sources(pa.table({"text": ["a", "", "b"], other: [1, 2, 3]}))[0].parts()).read(Problems())
        assert plain_texts(block, "text", unless=["tokens"])[1].tolist() == expected


@given(values, st.integers(1, 3))
def test_depth_counts_brackets_outside_strings(value, limit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_JSON_DEPTH", limit)
        if twins.depth(value) > limit:
            with pytest.raises(BrokenJsonError, match=f"nested deeper than the limit of {limit}"):
                parse_json(json.dumps(value))
        else:
            assert parse_json(json.dumps(value)) == value


def test_texts_keep_the_limit_on_depth(tmp_path):
    lines = ['{"text": "a", "b": ' + "[" * depth + "]" * depth + "}" for depth in (99, 100, 100_000)]
    reading = read(save(tmp_path / "a.jsonl", "\n".join(lines)), texts=True)
    assert reading.records == [(1, "a")]
    assert ["limit of 100; flatten it" in problem.message for problem in reading.problems] == [True, True]


@pytest.mark.parametrize("write", [json_lines, json.dumps, lambda records: json.dumps(records, indent=1)])
def test_regular_records_are_a_table(tmp_path, write):
    records = [{"day": "2020-01-01", "n": i, "p": i / 3, "in": {"de": "é😀", "ids": [i]}} for i in range(50)]
    block = next(open_sources(save(tmp_path / "a.json", write(records)))[0].parts()).read(Problems())
    assert string_table(block).to_pylist() == records
    assert string_table(next(open_sources(pa.table({"a": ["b"]}))[0].parts()).read(Problems())).to_pylist() == [
        {"a": "b"}
    ]


@pytest.mark.parametrize(
    "odd",
    [
        r'{"a": "x", "b": 0.5, "a": "y"}',
        r'{"a": "\udc00", "b": 0.5}',
        r'{"a": "\ud800", "b": 0.5}',
        r'{"a": 1, "b": 0.5}',
        r'{"a": "x"}',
        r'{"a": "x", "b": Inf}',
        r'{"a": "x", "b": 9007199254740993}',
        r'{"a": "x", "b": 0.5}{"a": "x", "b": 0.5}',
        '{"a": "x", "b": 0.5}{"a": "x", "b": 0.5}\n{"a": "x",\n"b": 0.5}',
        '{"a": "x", "b": 0.5, "c": ' + "[" * 100_000 + "]" * 100_000 + "}",
        '"x"',
    ],
    ids=range(11),
)
def test_no_table_is_made_of_what_arrow_might_read_otherwise(odd):
    plain = ['{"a": "x", "b": 0.5}'] * 40
    assert string_table(block_of(*plain)) is not None
    assert string_table(block_of(plain[0], odd, *plain)) is None


def test_a_table_never_disagrees_with_the_parser_after_any_one_edit():
    sound = r'{"a":[1,-0.5e+3],"t\u0065xt":"\u00e9\ud83d\ude00\n\/é","b":{"c":true,"d":10}}'
    edits = ["", *'"\\{}],:01-+.eudN \t\r\0']
    lines = {sound[:at] + edit + sound[at + gone :] for at in range(len(sound)) for edit in edits for gone in (0, 1)}
    tables = {line: string_table(block_of(sound, line, *[sound] * 15)) for line in lines}
    read_as = {line: table.to_pylist()[1] for line, table in tables.items() if table is not None}
    assert len(read_as) > 200
    assert read_as == {line: json.loads(line) for line in read_as}
