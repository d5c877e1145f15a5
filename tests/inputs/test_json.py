import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import snugbatch as sb
from snugbatch.core import limits
from snugbatch.inputs.blocks import BARE, Block
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.json_records import JsonRecords
from snugbatch.inputs.jsontext import BrokenJsonError, parse_json
from snugbatch.inputs.spans import as_array, find_records
from tests.inputs import twins
from tests.inputs.support import WAYS_TO_SAVE, first_block, json_lines, plain_columns, read, save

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
    return Block(JsonRecords(data, starts, ends), [InputFile(None, "a")], numbers, line_count)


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
        ('[{"a": 1},\n]', [{"a": 1}]),
        ("[]", []),
    ],
)
def test_what_a_record_is(tmp_path, content, expected):
    reading = read(save(tmp_path / "a.json", content))
    assert (reading.values, reading.problems) == (expected, [])


def test_json_lines_keep_their_types_under_any_name(tmp_path):
    block = first_block(save(tmp_path / "a.txt", '{"n": "12"}\n'), as_table=True)
    assert (list(block.content.values()), block.content.untyped) == ([{"n": "12"}], False)
    assert first_block(save(tmp_path / "a.txt", "n\n12\n"), as_table=True, keys=["n"]).content.untyped


def test_text_that_quotes_json_stays_text(tmp_path):
    for lines in [['{"text": "a"}', "is a record"], ["[1] A footnote"], ["{braces}"]]:
        assert read(save(tmp_path / "a.txt", "\n".join(lines))).values == lines
    assert read(save(tmp_path / "a.txt", '{"a": 1}'), document="file").values == ['{"a": 1}']


@given(st.lists(objects, max_size=8), st.sampled_from([None, 0, 2]), st.integers(1, 3), st.integers(1, 200))
def test_an_array_is_streamed_in_whole_groups(folder, records, indent, group, shard_bytes):
    content = json.dumps(records, indent=indent, ensure_ascii=False)
    reading = read(save(folder / "a.json", content), group=group, shard_bytes=shard_bytes)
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
    with pytest.raises(sb.DataError) as caught:
        sb.Tokenizer.train(path, vocab_size=300)
    assert [str(problem).split(";")[0] for problem in caught.value.problems] == [
        "a.jsonl:2: there is no field 'text' (found: 'id', 'body')",
        "a.jsonl:3: the field 'text' is None, not a string",
        "a.jsonl:4: the record is [1], not a string",
        "a.jsonl:5: the field 'text' has the lone surrogate U+D83D at character 1, which is half of a character",
    ]


@given(st.lists(objects, min_size=1, max_size=4), st.booleans(), st.sampled_from([(",", ":"), (" ,\t", " : ")]))
def test_columns_are_what_the_parser_gives(records, escaped, separators):
    block = block_of(*(json.dumps(record, ensure_ascii=escaped, separators=separators) for record in records))
    assert ("text" in plain_columns(block)) == (block.content.table() is not None)


def test_a_rare_key_or_a_change_of_type_leaves_the_other_columns_plain():
    lines = [json.dumps({"text": "a" * 1000, "url": None if i < 1500 else "b"}) for i in range(2200)]
    lines[7] = '{"text": "b", "rare": 1}'
    block = block_of(*lines)
    assert list(plain_columns(block)) == ["text"]
    assert {key: len(rows) for key, rows in block.keys.items()} == {"text": 2200, "url": 700, "rare": 1}


def test_dialogues_make_no_table():
    assert block_of('{"messages": [{"role": "user"}]}').content.table() is None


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
    records = [{"day": "2020-01-01", "n": i, "p": i + 0.5, "in": {"de": "é😀", "ids": [i]}} for i in range(50)]
    assert list(plain_columns(first_block(save(tmp_path / "a.json", write(records))))) == ["day", "n", "p"]


@pytest.mark.parametrize("write", [json_lines, json.dumps, lambda records: json.dumps(records, indent=1)])
def test_lists_of_ids_are_a_table(tmp_path, write):
    columns = plain_columns(first_block(save(tmp_path / "a.json", write([[1, 2, 3], [40_000, -5]]))))
    assert str(columns[BARE].type.value_type) == "int32"


@pytest.mark.parametrize(
    "odd",
    [
        r'{"a": "x", "b": 0.5, "a": "y"}',
        r'{"a": "\udc00", "b": 0.5}',
        r'{"a": "\ud800", "b": 0.5}',
        r'{"a": 1, "b": 0.5}',
        r'{"a": "x", "b": 1}',
        r'{"a": "x", "b": Inf}',
        r'{"a": "x", "b": 9007199254740993}',
        r'{"a": "x", "b": 0.5}{"a": "x", "b": 0.5}',
        '{"a": "x", "b": 0.5}{"a": "x", "b": 0.5}\n{"a": "x",\n"b": 0.5}',
        '{"a": "x", "b": 0.5, "c": ' + "[" * 100_000 + "]" * 100_000 + "}",
        '"x"',
    ],
    ids=range(11),
)
def test_no_column_is_made_of_what_arrow_might_read_otherwise(odd):
    plain = ['{"a": "x", "b": 0.5}'] * 40
    assert list(plain_columns(block_of(*plain))) == ["a", "b"]
    assert "b" not in plain_columns(block_of(plain[0], odd, *plain))


def test_a_table_never_disagrees_with_the_parser_after_any_one_edit():
    sound = r'{"a":[1,-0.5e+3],"t\u0065xt":"\u00e9\ud83d\ude00\n\/é","b":{"c":true,"d":10}}'
    edits = ["", *'"\\{}],:01-+.eudN \t\r\0']
    lines = {sound[:at] + edit + sound[at + gone :] for at in range(len(sound)) for edit in edits for gone in (0, 1)}
    assert sum(bool(plain_columns(block_of(sound, line, *[sound] * 31))) for line in lines) > 200
