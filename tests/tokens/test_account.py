"""What a build says that it read, left unread and guessed."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import snugbatch as sb
from tests.hub import tokenizer_folder
from tests.tokens.twins import samples_of, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::snugbatch.DataWarning")
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture(params=["python", "jsonl", "parquet"])
def saved(request, tmp_path):
    """Each is read in a way of its own."""

    def save(records):
        if request.param == "parquet":
            names = dict.fromkeys(name for record in records for name in record)
            table = pa.table({name: [record.get(name) for record in records] for name in names})
            pq.write_table(table, tmp_path / "in.parquet")
            return tmp_path / "in.parquet"
        return records if request.param == "python" else write_jsonl(tmp_path / "in.jsonl", records)

    return save


def build(inputs, tmp_path, **options):
    return sb.Tokens.build(inputs, tmp_path / "store", **{"tokenizer": "bytes", "chat_template": CHATML, **options})


def account(data):
    return tuple(data.summary()[key] for key in ("read_fields", "unused_fields"))


@pytest.mark.parametrize(
    "record",
    [{"text": "Hi"}, {"tokens": [5, 6]}, {"input_ids": [5, 6], "labels": [-100, 6]}, {"messages": TURNS}],
    ids=lambda record: next(iter(record)),
)
def test_fields_are_counted_on_every_way(saved, record, tmp_path):
    records = [record, {"id": 7, **record}, {**record, "weight": 2, "id": 8}, {**record, "weight": 3, "url": None}]
    with pytest.raises(sb.DataError, match=r"nothing reads 'weight' in 2 records .*keep=\['weight'\]") as refused:
        build(saved(records), tmp_path)
    assert [problem.line for problem in refused.value.problems] == [3, 4]
    data = build(saved(records), tmp_path, ignore=["weight"])
    assert (account(data), data.problems) == ((dict.fromkeys(record, 4), {"id": 2, "weight": 2}), [])
    assert account(sb.Tokens(data.path)) == account(data)

    kept = build(saved(records[2:]), tmp_path, keep=["weight"], overwrite=True)
    assert (account(kept), kept.problems) == (({**dict.fromkeys(record, 2), "weight": 2}, {"id": 1}), [])


def test_one_message_names_every_refused_key_and_skip_bad_loses_few_records_or_none(tmp_path):
    odd = [
        {"messages": [TURNS[0] | {"country": "NO"}, TURNS[1]], "notes": ["Later"]},
        {"messages": TURNS, "notes": [1]},
    ]
    counted = r"'notes' in 2 records .*'messages.country' in 1 record .*ignore=\['notes', 'messages.country'\]"
    with pytest.raises(sb.DataError, match=counted):
        build([*odd, *[{"messages": TURNS}] * 3], tmp_path)
    with pytest.raises(sb.DataError, match=f"skip_bad would leave out most records.*{counted}"):
        build([*odd, {"messages": TURNS}], tmp_path, skip_bad=True)
    with pytest.warns(sb.DataWarning, match=f"left out 2 records.*{counted}"):
        assert len(build([*odd, *[{"messages": TURNS}] * 3], tmp_path, skip_bad=True)) == 3


@pytest.mark.parametrize(
    ("record", "field", "key"),
    [
        ({"text": "Hi", "text_pair": "Hello"}, None, "text_pair"),
        ({"sentence1": "Hi", "sentence2": "Hello", "label": 1}, "sentence1", "sentence2"),
        ({"instruction": "Hi", "output": "Hello"}, "output", "instruction"),
        ({"text": "Hi", "systemPrompt": "Be brief."}, None, "systemPrompt"),
        ({"text": "Hi", "photo": "a/fox.JPG"}, None, "photo"),
        ({"text": "Hi", "clip": {"path": "a.wav", "bytes": None}}, None, "clip"),
        ({"input_ids": [5, 6], "response_mask": [0, 1], "token_type_ids": [0, 0]}, None, "response_mask"),
        ({"input_ids": [5, 6], "lossMask": [0, 1]}, None, "lossMask"),
    ],
)
def test_what_may_belong_to_text_is_refused_until_it_is_ignored(saved, record, field, key, tmp_path):
    with pytest.raises(sb.DataError, match=rf"ignore=\['{key}'\]"):
        build(saved([record]), tmp_path, field=field)
    data = build(saved([record]), tmp_path, field=field, ignore=key)
    assert data.describe(0)["text"] in (record.get(field or "text"), "\x05\x06")


@pytest.mark.parametrize(
    "keys",
    [
        "id dump url date language language_score token_count",
        "id source added metadata",
        "title label path image_id operating_system",
    ],
)
def test_what_describes_a_text_is_only_listed(saved, keys, tmp_path):
    beside = {
        key: {"metadata": {"image": "a.png"}, "url": "https://a.example/b.jpg"}.get(key, "x") for key in keys.split()
    }
    data = build(saved([{"text": "<audio> and <img>a.png</img>", **beside}]), tmp_path)
    assert (account(data), data.problems) == (({"text": 1}, dict.fromkeys(beside, 1)), [])


@pytest.mark.parametrize(
    "said", [{"text": "Hello there"}, {"messages": [{**TURNS[0], "content": "Hello there"}, TURNS[1]]}]
)
def test_ids_must_spell_the_text_beside_them(saved, said, tmp_path):
    own = list(b"<s>hello there")
    assert build(saved([{**said, "input_ids": own}]), tmp_path)[0]["tokens"].tolist() == own
    foreign = saved([{**said, "input_ids": [88, 89, 90], "labels": [88, 89, 90]}])
    with pytest.raises(sb.DataError, match=r"another tokenizer.*ignore=\['input_ids', 'labels'\]"):
        build(foreign, tmp_path, overwrite=True)
    assert "Hello there" in build(foreign, tmp_path, overwrite=True, ignore=["input_ids", "labels"]).describe(0)["text"]


def test_ids_in_the_cells_of_a_table_are_ids(tmp_path):
    (table := tmp_path / "in.csv").write_text('tokens,loss_mask\n"[5, 6, 7]","[0, 1, 1]"\n')
    assert samples_of(build(table, tmp_path)) == [[(5, False), (6, True), (7, True)]]
    table.write_text("tokens,id\n[5 6 7],1\n")
    with pytest.raises(sb.DataError, match="a list of token ids"):
        build(table, tmp_path, overwrite=True, field="tokens")


def test_the_commands_give_the_account(cli, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(CHATML, "utf-8")
    file = write_jsonl(tmp_path / "in.jsonl", [{"instruction": "Hi", "output": "Hello", "id": 1}] * 3)
    command = ["build", "tokens", file, "-o", tmp_path / "s", "--tokenizer", "bytes", "--chat-template", template]
    for said in (cli(*command).err, cli(*command).err, cli("show", tmp_path / "s").out):
        assert "Read: 'instruction' in 3 records, 'output' in 3 records.\nNot read: 'id' in 3 records.\n" in said
        assert "Guessed: the dialect is Alpaca (3 times)." in said


@pytest.mark.parametrize("options", [{}, {"group": 2}])
def test_kept_shards_are_counted_too(options, tmp_path):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}] * 3) for name in "ab"]
    build(files[:1], tmp_path, **options)
    data = build(files, tmp_path, overwrite=True, **options)
    assert (data.built.kept_shards, account(data)) == (1, ({"text": 6}, {}))


def test_pairs_count_their_fields(saved, tmp_path):
    records = [{"source": "a", "target": "b", "id": 1}, {"source": "c", "target": "d", "id": 2, "weight": 0}]
    with pytest.raises(sb.DataError, match="nothing reads 'weight' in 1 record"):
        sb.Pairs.build(saved(records), None, tmp_path / "store")
    data = sb.Pairs.build(saved(records), None, tmp_path / "store", ignore=["weight"])
    assert account(data) == ({"source": 2, "target": 2}, {"id": 2, "weight": 1})


@pytest.mark.parametrize(
    "beside", [{"labels": [-100, -100, 7]}, {"loss_mask": [False, False, True]}, {"loss_mask": [0, 0, 1]}]
)
@pytest.mark.parametrize("field", [None, "tokens"])
def test_a_mask_beside_tokens_is_honoured(saved, beside, field, tmp_path):
    data = build(saved([{"tokens": [5, 6, 7], **beside}]), tmp_path, field=field)
    assert samples_of(data) == [[(5, False), (6, False), (7, True)]]
    assert samples_of(sb.Tokens.build(list(data), tmp_path / "again")) == samples_of(data)


def test_kept_labels_are_no_mask(saved, tmp_path):
    data = build(saved([{"tokens": [5, 6], "labels": [-100, 6]}]), tmp_path, keep={"labels": sb.fields.Text()})
    assert samples_of(data) == [[(5, True), (6, True)]]


def test_text_that_spells_a_special_token_is_one_warning(saved, tmp_path):
    tokenizer = sb.Tokenizer.train(texts=["x"], vocab_size=260, unit="byte", special=["<|im_start|>"])
    texts = ["a <|im_", "start|>", "<|im_start|>user <|im_start|>", "é<|im_start|>"]
    inputs = saved([{"text": text} for text in texts])
    [warning] = build(inputs, tmp_path, tokenizer=tokenizer).problems
    assert warning.line == 3
    assert "in 2 records, first '<|im_start|>'" in warning.message and "allow_special=True" in warning.message
    assert build(inputs, tmp_path, tokenizer=tokenizer, allow_special=True, overwrite=True).problems == []


def test_unknown_tokens_are_counted(tmp_path):
    file = write_jsonl(tmp_path / "in.jsonl", [{"text": "fine " * 20}, {"text": "if (a < b) { 猫 }"}])
    data = sb.Tokens.build(file, tmp_path / "store", tokenizer=tokenizer_folder("google-t5/t5-small"))
    [warning] = data.problems
    assert (warning.line, data.summary()["unknown_tokens"]) == (2, 4)
    assert "4 unknown text tokens became <unk>" in warning.message


def test_quotes_taken_off_a_tsv_that_nobody_quoted_are_named(tmp_path):
    (table := tmp_path / "t.tsv").write_text('text\tid\nplain\t1\n"Tea?""Yes."\t2\nsay "no"\t3\n')
    with pytest.warns(sb.DataWarning, match="t.tsv:3: warning: took the quotes off cells in 1 row"):
        sb.Tokens.build(table, tmp_path / "typed", tokenizer="bytes")
    table.write_text('text\tid\nplain\t1\n"Yes."\t2\n')
    assert sb.Tokens.build(table, tmp_path / "needless", tokenizer="bytes").problems
    for name, saved in enumerate(['"text"\t"id"\n"plain"\t"1"\n', 'text\tid\nplain\t1\n"say ""no"""\t2\n']):
        table.write_text(saved)
        assert not sb.Tokens.build(table, tmp_path / str(name), tokenizer="bytes").problems
