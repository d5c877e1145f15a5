"""Each convention gives what the same dialogue gives in the form of transformers."""

import csv
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import snugbatch as sb
from tests.dialogues.templates import assistant, tool, trained, user, warnings_of
from tests.tokens.twins import samples_of, write_jsonl

SYSTEM = {"role": "system", "content": "Be brief."}
HI, HELLO, WHY, BECAUSE = user("Hi"), assistant("Hello"), user("Why?"), assistant("Because.")
TOOL = tool("weather", "city")
OSLO, ROME = ({"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome"))
AS_TEXT = {"name": "weather", "arguments": '{"city":"Oslo"}'}
SNOW = {"role": "tool", "content": "Snow"}


def calling(*functions, **more):
    return assistant(tool_calls=[{"type": "function", "function": function} for function in functions], **more)


def sharegpt(*turns):
    return [{"from": who, "value": text} for who, text in turns]


def parts(role, **values):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in values.items()]}


PLAIN = {"messages": [HI, HELLO]}
WITH_SYSTEM = {"messages": [SYSTEM, HI, HELLO]}
WITH_CALL = {"messages": [HI, calling(OSLO), SNOW, HELLO], "tools": [TOOL]}
TWO_CALLS = {"messages": [HI, calling(OSLO, ROME, content="Wait")]}
THINKING = {"messages": [HI, assistant("Hello", reasoning_content="Hm")]}
BOTH = assistant(tool_calls=[{"id": "a", "function": OSLO}, {"id": "b", "function": ROME}])
SUN = {"role": "tool", "content": "Sun", "tool_call_id": "b"}
TWO_RESULTS = {"messages": [HI, calling(OSLO, ROME), SNOW, {**SNOW, "content": "Sun"}, HELLO]}
SAME = {
    "question and answer": ({"question": "Hi", "answer": "Hello"}, PLAIN),
    "LangChain's calls": (
        {"messages": [HI, assistant(tool_calls=[{"name": "weather", "args": OSLO["arguments"], "type": "tool_call"}])]},
        {"messages": [HI, calling(OSLO)]},
    ),
    "Anthropic's parts": (
        {
            "messages": [
                HI,
                assistant([{"type": "tool_use", "id": "a", "name": "weather", "input": OSLO["arguments"]}]),
                user([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Snow"}]}]),
                HELLO,
            ],
            "tools": [{key.replace("parameters", "input_schema"): own for key, own in TOOL["function"].items()}],
        },
        WITH_CALL,
    ),
    "results in another order": ({"messages": [HI, BOTH, SUN, SNOW | {"tool_call_id": "a"}, HELLO]}, TWO_RESULTS),
    "results in their tags": (
        {
            "messages": [
                *TWO_RESULTS["messages"][:2],
                {**SNOW, "content": "<tool_response>\nSnow\n</tool_response>\n<tool_response>Sun</tool_response>"},
                HELLO,
            ]
        },
        TWO_RESULTS,
    ),
    "Alpaca": ({"instruction": "Hi", "input": "", "output": "Hello"}, PLAIN),
    "Alpaca with input": (
        {"Instruction": "a", "Input": "b", "Output": 4},
        {"messages": [user("a\nb"), assistant("4")]},
    ),
    "Alpaca with history": (
        {"instruction": "Why?", "output": "Because.", "system": "Be brief.", "history": [["Hi", "Hello"]]},
        {"messages": [SYSTEM, HI, HELLO, WHY, BECAUSE]},
    ),
    "Dolly": ({"instruction": "a", "context": "b", "response": "Hello"}, {"messages": [user("a\nb"), HELLO]}),
    "ShareGPT": (
        {"conversations": sharegpt(("human", "Hi"), ("gpt", "Hello")), "system": "Be brief.", "tools": "[]"},
        WITH_SYSTEM,
    ),
    "ShareGPT with a call": (
        {
            "conversations": sharegpt(
                ("human", "Hi"), ("function_call", json.dumps(OSLO)), ("observation", "Snow"), ("gpt", "Hello")
            ),
            "tools": json.dumps([TOOL["function"]]),
        },
        WITH_CALL,
    ),
    "ShareGPT with parallel calls": (
        {"conversations": sharegpt(("human", "Hi"), ("gpt", "Wait"), ("function_call", json.dumps([OSLO, ROME])))},
        TWO_CALLS,
    ),
    "arguments as text": ({**WITH_CALL, "messages": [HI, calling(AS_TEXT), SNOW, HELLO]}, WITH_CALL),
    "OpenAI's older calls": (
        {
            "messages": [
                HI,
                {**assistant(function_call=AS_TEXT), "content": None},
                {**SNOW, "role": "function"},
                HELLO,
            ],
            "functions": [TOOL["function"]],
        },
        WITH_CALL,
    ),
    "a result that is no text": (
        {"messages": [HI, calling(OSLO), {"role": "tool", "content": {"sky": "é"}}, HELLO]},
        {"messages": [HI, calling(OSLO), {"role": "tool", "content": '{"sky": "é"}'}, HELLO]},
    ),
    "parts with a value": ({"messages": [parts("user", text="Hi"), parts("assistant", text="Hello")]}, PLAIN),
    "parts with a text": ({"messages": [user([{"type": "text", "text": "H", "value": None}, "i"]), HELLO]}, PLAIN),
    "reasoning in parts": ({"messages": [HI, parts("assistant", reasoning="Hm", text="Hello")]}, THINKING),
    "a call in parts": (
        {
            **WITH_CALL,
            "messages": [HI, parts("assistant", tool_call=json.dumps(OSLO)), parts("tool", text="Snow"), HELLO],
        },
        WITH_CALL,
    ),
    "thinking": ({"messages": [HI, assistant("Hello", thinking="Hm")]}, THINKING),
    "reasoning": ({"messages": [HI, assistant("Hello", reasoning="Hm")]}, THINKING),
    "roles in any case": ({"messages": [{**HI, "role": "USER"}, {**HELLO, "role": " Assistant"}]}, PLAIN),
    "system beside messages": ({**PLAIN, "system": "Be brief."}, WITH_SYSTEM),
    "system twice": ({**WITH_SYSTEM, "system_prompt": "Be brief."}, WITH_SYSTEM),
    "system beside a prompt": ({"prompt": "Hi", "completion": "Hello", "system": "Be brief."}, WITH_SYSTEM),
    "messages as JSON text": ({"messages": json.dumps([HI, HELLO])}, PLAIN),
    "a good answer of KTO": ({**PLAIN, "label": True}, PLAIN),
}


@pytest.mark.parametrize("name", SAME)
def test_a_convention_gives_the_dialogue_that_it_means(build, name):
    data = build(SAME[name], "qwen3")
    given, meant = samples_of(data)
    assert given == meant
    assert (data.summary()["unused_fields"], warnings_of(data)) == ({}, [])


def test_alpaca_and_sharegpt_read_the_same_from_a_table(build, tmp_path):
    records = [SAME["Alpaca with history"][0], {**SAME["Alpaca"][0], "system": "", "history": ""}]
    with (file := tmp_path / "saved.csv").open("w", newline="", encoding="utf-8-sig") as out:
        table = csv.DictWriter(out, ["instruction", "input", "output", "system", "history"], delimiter=";")
        table.writeheader()
        table.writerows(
            {**record, "history": record["history"] and json.dumps(record["history"])} for record in records
        )
    assert samples_of(build(file)) == samples_of(build(records))


@pytest.mark.parametrize("beside", [SAME["Alpaca"][0], {"conversations": SAME["ShareGPT"][0]["conversations"]}])
def test_a_dialogue_outranks_the_text_that_was_made_from_it(build, beside):
    records = [{**beside, "text": (text := "Be brief.\n### Hi\n### Hello")}]
    assert trained(build(records)) == ["Hello<|im_end|>"]
    assert trained(build(records, field="text")) == trained(build(records, False)) == [f"{text}<|endoftext|>"]
    with pytest.raises(sb.DataError, match="nothing reads 'text'"):
        build([{**beside, "text": "Something else"}])


def test_cells_that_pandas_or_datasets_wrote_are_parsed_and_cut_ones_refused(build, tmp_path):
    expected = samples_of(build([PLAIN]))
    datasets.Dataset.from_list([PLAIN]).to_csv(file := tmp_path / "saved.csv")
    assert samples_of(build(file)) == expected
    file.write_text(f'prompt,completion\n"{[HI]}","{[HELLO]}"\n')
    assert samples_of(build(file)) == expected
    file.write_text(f'dialog,id\n"{[HI, HELLO]}",1\n')
    assert samples_of(build(file, field="dialog")) == expected
    with pytest.raises(sb.DataError, match="cut off"):
        build([{"messages": json.dumps([HI, HELLO])[:-9]}])


@pytest.mark.parametrize("answer", [HELLO, [HI, HELLO]])
def test_an_answer_that_is_json_stays_text(build, answer):
    assert trained(build([{"prompt": "Hi", "completion": json.dumps(answer)}])) == [json.dumps(answer) + "<|im_end|>"]


def test_a_prompt_that_has_been_through_a_template_is_refused_with_advice_that_works(build):
    record = {"prompt": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "completion": "Hello<|im_end|>"}
    for allowed in (False, True):
        with pytest.raises(sb.DataError, match=r"chat_template=False .* allow_special=True"):
            build([record], allow_special=allowed)
    data = build([record], False, allow_special=True)
    assert data.describe(0)["spans"] == [(record["prompt"], False), (record["completion"], True)]


def test_tools_that_the_system_turn_lists_are_not_listed_twice(build):
    system = {"role": "system", "content": f"<tools>{[TOOL]}</tools>"}
    record = {**WITH_CALL, "messages": [system, *WITH_CALL["messages"]]}
    with pytest.raises(sb.DataError, match=r"ignore=\['tools'\]"):
        build([record])
    assert build([record], ignore=["tools"]).describe(0)["text"].count("Looks it up") == 1


@pytest.mark.parametrize("form", ["parquet", "datasets"])
def test_uneven_dialogues_give_the_same_samples_from_arrow(build, form, tmp_path):
    shares = {"name": "shares", "arguments": {"ticker": "ACME"}}
    records = [{"messages": [HI, calling(OSLO)]}, {"messages": [HI, calling(shares), SNOW, HELLO | {"weight": 0}]}]
    expected, file = samples_of(build(records)), write_jsonl(tmp_path / "in.jsonl", records)
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), given := tmp_path / "in.parquet")
    else:
        given = datasets.Dataset.from_json(str(file), cache_dir=str(tmp_path / "cache"))
    data = build(given)
    assert samples_of(data) == expected
    assert trained(data, 1) == [
        '<tool_call>\n{"name": "shares", "arguments": {"ticker": "ACME"}}\n</tool_call><|im_end|>'
    ]


@pytest.mark.parametrize("weight", [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}, {"trainable": False}])
def test_a_turn_of_weight_0_carries_no_loss(build, weight):
    data = build([{"messages": [HI, HELLO | weight, WHY, BECAUSE | {"weight": 1}], "system": "Be brief."}])
    assert trained(data) == ["Because.<|im_end|>"]
    assert warnings_of(data) == []


def test_a_weight_on_the_users_turn_is_a_warning(build):
    [warning] = warnings_of(build([{"messages": [HI | {"weight": 1}, HELLO]}]))
    assert "not the assistant's" in warning and "1 record" in warning


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [user([{"type": "video", "video": "a.png"}]), HELLO]}, "part .* cannot be read"),
        ({"messages": [user([{"type": "text", "body": "Hi"}]), HELLO]}, "part .* cannot be read"),
        ({"messages": [HI, HELLO | {"weight": "no"}]}, "weight of message 1 is 'no'"),
        ({"messages": [HI, HELLO | {"weight": 0.01}]}, "weight of message 1 is 0.01"),
        ({"messages": [HI, BOTH, SUN, HELLO]}, "results only for"),
        ({"messages": [HI, calling(OSLO), {**SNOW, "content": "So: <tool_response>Snow</tool_response>"}]}, "beside"),
        ({"messages": [HI, {"role": "assistant", "answer": "Hello"}]}, "message 1 has no 'content'"),
        ({"messages": [HI, assistant("Hello", thinking="a", reasoning="b")]}, "must be one text"),
        ({"messages": [HI, calling({"name": "f", "arguments": "{city"})]}, "needs a JSON object"),
        ({"conversations": sharegpt(("human", "Hi"), ("function_call", "weather()"))}, "'weather..'; it must be"),
        ({"instruction": "Hi", "output": "Hello", "history": ["Hi"]}, "list of .prompt, answer. pairs"),
        ({"instruction": "Hi", "output": ["Hello"]}, "'output' is .'Hello'.; it must be text"),
        ({**PLAIN, "chat_template_kwargs": 1}, "must be an object"),
        ({**PLAIN, "tools": "weather, clock"}, "each must be a JSON object"),
        ({"prompt": [], "completion": []}, "no assistant turn"),
    ],
)
def test_what_cannot_be_read_is_an_error(build, record, words):
    with pytest.raises(sb.DataError, match=words):
        build([record])


@pytest.mark.parametrize("record", [PLAIN, {"prompt": "Hi", "completion": "Hello"}])
def test_an_answer_to_avoid_is_refused_unless_it_is_skipped_or_kept(build, record):
    records = [{**record, "label": True}, {**record, "label": False}]
    with pytest.raises(sb.DataError, match=r":2: 'label' is false, which marks an answer to avoid.*skip_bad.*keep="):
        build(records)
    assert len(build(records, skip_bad=True)) == 1
    assert [sample["label"] for sample in build(records, keep=["label"])] == [True, False]


def test_only_the_answer_that_kto_labels_carries_loss(build):
    data = build([{"messages": [HI, HELLO, WHY, BECAUSE], "label": False}], keep=["label"])
    assert trained(data) == ["Because.<|im_end|>"]


def test_a_preference_in_plain_text_is_refused_with_advice_that_works(build):
    record = {"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"}
    with pytest.raises(sb.DataError, match=r"rename={'chosen': 'completion'}.*ignore=\['rejected'\]"):
        build([record])
    assert trained(build([record], rename={"chosen": "completion"}, ignore=["rejected"])) == ["Hello<|im_end|>"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [HI, HELLO, WHY], "chosen": BECAUSE, "rejected": HELLO},
        {"prompt": [HI, HELLO, WHY], "chosen": [BECAUSE], "rejected": [HELLO]},
    ],
)
def test_a_preference_is_refused_with_advice_that_works(build, record):
    with pytest.raises(sb.DataError, match=r"preference between two answers.*--field chosen"):
        build([record])
    data = build([record], field="chosen")
    assert trained(data) == ["Because.<|im_end|>"]
    assert "Why?" in data.describe(0)["text"]
