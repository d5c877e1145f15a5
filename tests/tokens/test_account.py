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
    data = build(saved(records), tmp_path)
    assert account(data) == (dict.fromkeys(record, 4), {"id": 2, "weight": 2})
    [warning] = data.problems
    assert warning.line == 3
    assert "'weight' is not read, in 2 records" in warning.message and "keep=['weight']" in warning.message
    assert account(sb.Tokens(data.path)) == account(data)

    kept = build(saved(records[2:]), tmp_path, keep=["weight"], overwrite=True)
    assert (account(kept), kept.problems) == (({**dict.fromkeys(record, 2), "weight": 2}, {"id": 1}), [])


@pytest.mark.parametrize(
    ("name", "is_warned"),
    [
        *((name, True) for name in ["sample_weight", "lossMask", "Label", "system_prompt", "images", "image_path"]),
        *((name, False) for name in ["id", "url", "image_id", "source", "operating_system", "prompt", "meta"]),
        ("score_chosen", False),
    ],
)
def test_only_a_field_that_looks_as_if_it_mattered_is_a_warning(name, is_warned, tmp_path):
    assert len(build([{"text": "Hi", name: "x"}], tmp_path).problems) == is_warned


def test_an_answer_without_its_prompt_and_an_unknown_key_of_a_turn_are_warnings(tmp_path):
    [warning] = build([{"instruction": "Hi", "output": "Hello"}], tmp_path, field="output").problems
    assert "'instruction' is not read" in warning.message and "leave out field=" in warning.message
    data = build([{"messages": [TURNS[0] | {"id": 1}, TURNS[1] | {"masked": True}]}], tmp_path, overwrite=True)
    assert data.summary()["unused_fields"] == {"messages.id": 1, "messages.masked": 1}
    [warning] = data.problems
    assert "a 'weight' of 0" in warning.message


def test_a_dialogues_unread_images_name_the_processor(tmp_path):
    [warning] = build([{"messages": TURNS, "images": ["fox.jpg"]}], tmp_path).problems
    assert "'images' is not read" in warning.message and "processor=" in warning.message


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
    data = sb.Pairs.build(saved(records), None, tmp_path / "store")
    assert account(data) == ({"source": 2, "target": 2}, {"id": 2, "weight": 1})
    assert len(data.problems) == 1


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
    file = write_jsonl(tmp_path / "in.jsonl", [{"text": "fine"}, {"text": "if (a < b) { 猫 }"}])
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
