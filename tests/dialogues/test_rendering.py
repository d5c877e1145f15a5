"""What a template keeps, what it loses, and where the loss falls."""

import json

import pytest
from transformers import AutoTokenizer

import snugbatch as sb
from tests.dialogues.templates import (
    DIALOGUES,
    TOOLS,
    WEATHER,
    assistant,
    result,
    source,
    trained,
    user,
    warnings_of,
)
from tests.hub import tokenizer_folder
from tests.tokens.twins import ids_of, write_jsonl

Q, A = user("Cold?"), assistant("Very.")
SNOW = result("findweather", "Snow")
TEXT_CALL = {**WEATHER, "function": {"name": "findweather", "arguments": '{"city":"Oslo"}'}}
CALL = '<|tool_call>call:findweather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>'


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        ("cohere2", [Q, A], ["Very.<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("phi3", [Q, A], ["Very.<|end|>"]),
        ("llama3_1_v2", [Q, A], ["Very.<|eot_id|>"]),
        ("smolvlm", [Q, A], [" Very.<end_of_utterance>"]),
        (
            "smolvlm",
            [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in (Q, A)],
            [" Very.<end_of_utterance>"],
        ),
        ("gptoss", [Q, A, Q, A], [f"<|channel|>final<|message|>Very.{stop}" for stop in ("<|end|>", "<|return|>")]),
        (
            "gptoss",
            [Q, A | {"reasoning_content": "Hm"}],
            ["<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Very.<|return|>"],
        ),
        ("qwen3", [Q, A | {"thinking": "Hm"}], ["<think>\nHm\n</think>\n\nVery.<|im_end|>"]),
        ("qwen3", [Q, assistant("<think>Hm</think>Very.")], ["<think>\nHm\n</think>\n\nVery.<|im_end|>"]),
        ("olmo3_think", [Q, assistant("<think>Hm</think>Very."), Q], ["Hm</think>Very.<|im_end|>"]),
        (
            "glm4moe",
            [Q, A, Q, A | {"thinking": "Hm"}],
            ["\n<think></think>\nVery.<|user|>", "\n<think>Hm</think>\nVery."],
        ),
        ("gemma4_v10", [Q, assistant("Wait.", tool_calls=[WEATHER]), SNOW, Q], [CALL, "Wait.<turn|>"]),
        (
            "gemma4_v10",
            [Q, assistant("Wait.", tool_calls=[WEATHER]), SNOW | {"content": ""}, Q],
            [CALL, "Wait.<turn|>"],
        ),
        (
            "gemma4_v10",
            [Q, A | {"tool_calls": [WEATHER], "tool_responses": [{"name": "findweather", "response": {"sky": 1}}]}],
            [CALL, "Very.<turn|>"],
        ),
        (
            "qwen2_5",
            [Q, assistant(tool_calls=[TEXT_CALL])],
            ['<tool_call>\n{"name": "findweather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'],
        ),
        (
            "deepseekv3",
            [Q, assistant(tool_calls=[TEXT_CALL])],
            [
                "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>findweather\n```json\n"
                '{"city":"Oslo"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>'
            ],
        ),
        (  # The template looks at how the user's text starts and ends.
            "qwen3",
            [Q, A | {"thinking": "Hm"}, user("<tool_response>Snow</tool_response>"), A],
            ["<think>\nHm\n</think>\n\nVery.<|im_end|>", "<think>\n\n</think>\n\nVery.<|im_end|>"],
        ),
        ("qwen2", [A, A, user(""), assistant(""), Q], ["Very.<|im_end|>", "Very.<|im_end|>", "<|im_end|>"]),
    ],
)
def test_loss_is_on_what_the_model_must_write(build, template, messages, expected):
    options = {"template_options": {"bos_token": "<s>"}, "eos": False}
    assert trained(build([{"messages": messages}], template, **options)) == expected


@pytest.mark.parametrize(
    ("template", "dialogue", "words"),
    [
        ("smollm2", "call", "has no tool calls, so the call of 'findweather' is lost; give another template"),
        ("gptoss", "parallel calls", "the call of 'findshares' is lost"),
    ],
)
def test_a_lost_call_is_an_error(build, template, dialogue, words):
    with pytest.raises(sb.DataError, match=words):
        build([DIALOGUES[dialogue]], template)


def test_lost_arguments_are_an_error(build):
    names_only = (
        "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}</s>{% endfor %}"
    )
    with pytest.raises(sb.DataError, match="drops the arguments of 'findweather'"):
        build([DIALOGUES["last call"]], None, chat_template=names_only)


@pytest.mark.parametrize(
    ("template", "record", "lost"),
    [
        ("qwen2_5", {"messages": [Q, A | {"reasoning_content": "Hm"}]}, "reasoning"),
        ("llama3_1", {"messages": [Q, assistant("Wait.", tool_calls=[WEATHER]), SNOW, A]}, "text beside a call"),
        ("gemma4", {"messages": [Q, assistant("<|channel>thought\nHm<channel|>Very.")]}, "part of an answer"),
    ],
)
def test_whatever_else_is_lost_is_one_warning_with_its_count(build, template, record, lost):
    data = build([DIALOGUES["plain"], record, record, record], template)
    [warning] = data.problems
    assert (warning.line, data.summary()["lost"]) == (2, {lost: 3})
    assert lost in warning.message and "3 times" in warning.message


def test_a_lost_context_is_an_error(build):
    with pytest.raises(sb.DataError, match="drops the developer turn 'Be brief"):
        build([{"messages": [{"role": "developer", "content": "Be brief."}, Q, A]}], "phi3")
    with pytest.raises(sb.DataError, match=r"drops the tools 'findweather'.*ignore=\['tools'\]"):
        build(records := [{"messages": [Q, A], "tools": TOOLS}], "smollm2")
    assert trained(build(records, "smollm2", ignore=["tools"])) == ["Very.<|im_end|>"]


@pytest.mark.parametrize("system", ["/no_think", "thinking off"])
def test_a_template_may_test_the_system_prompt(build, system):
    switch = "{{ 'thinking off' if messages[0].content in ['/no_think', 'thinking off', 'Be brief.'] }}"
    turns = "{% for m in messages[1:] %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    data = build([{"system": system, "messages": [Q, A]}], None, chat_template=switch + turns)
    assert (trained(data), data.problems) == (["Very.</s>"], [])
    with pytest.raises(sb.DataError, match="drops the system turn"):
        build([{"system": "Be brief.", "messages": [Q, A]}], None, chat_template=switch + turns)


def test_no_loss_falls_on_an_id_that_follows_a_result(build):
    template = (
        "{% for m in messages %}{% if m.role == 'tool' %}({{ m.content }}, the id of the call: {{ m.tool_call_id }})"
        "{% elif m.role == 'user' %}[{{ m.content }}]{% else %}"
        "{{ m.tool_calls | tojson if m.tool_calls else m.content }}</s>{% endif %}{% endfor %}"
    )
    assert trained(build([DIALOGUES["call"]], None, chat_template=template, ignore=["tools"]))[1] == "Très froid.</s>"


def test_empty_answers_are_counted(build):
    [warning] = warnings_of(build([{"instruction": "Cold?", "output": ""}] * 2))
    assert "2 empty answers" in warning


@pytest.mark.parametrize(
    ("template", "record"), [(False, {"prompt": "Cold?", "completion": "Very."}), ("glm4moe", {"messages": [Q, A]})]
)
def test_an_answer_with_no_stop_token_gets_the_eos_or_one_warning_whose_advice_works(build, template, record):
    assert trained(build([record], template))[0].endswith("Very.<|endoftext|>")
    [warning] = warnings_of(build([record] * 3, template, eos=False))
    assert "3 samples" in warning and "stop token" in warning and "--eos" in warning
    data = build([record], template, eos="<|endoftext|>")
    assert trained(data)[0].endswith("Very.<|endoftext|>")
    assert warnings_of(data) == []


def test_options_reach_the_template_and_a_records_own_come_first(build):
    records = [{"messages": [Q, A]}, {"messages": [Q, A], "chat_template_kwargs": {"enable_thinking": True}}]
    data = build(records, "qwen3", template_options={"enable_thinking": False})
    assert (trained(data, 0), trained(data, 1)) == (["Very.<|im_end|>"], ["<think>\n\n</think>\n\nVery.<|im_end|>"])
    [warning] = warnings_of(build(records[:1], "qwen3", template_options={"enable_thought": False}))
    assert "never uses 'enable_thought'" in warning


def test_the_date_is_fixed_unless_it_is_given(build):
    data = build([{"messages": [Q, A]}], "gptoss")
    assert "Current date: 2025-01-01" in data.describe(0)["text"]
    assert any("2025-01-01" in guess and "--date" in guess for guess in data.summary()["guesses"])
    data = build([{"messages": [Q, A]}], "gptoss", date="2031-02-03")
    assert "Current date: 2031-02-03" in data.describe(0)["text"]
    assert data.summary()["guesses"] == {}
    with pytest.raises(ValueError, match="date must be a day such as"):
        build([{"messages": [Q, A]}], date="3 Feb")


def test_the_command_takes_options_and_a_date(cli, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(source("gptoss"), "utf-8")
    file, store = write_jsonl(tmp_path / "in.jsonl", [{"messages": [Q, A]}]), tmp_path / "store"
    command = ["build", "tokens", file, "-o", store, "--tokenizer", "bytes", "--chat-template", template]
    assert cli(*command, "--date", "2031-02-03", "--template-options", '{"reasoning_effort": "low"}').status == 0
    assert "2031-02-03\n\nReasoning: low" in sb.Tokens(store).describe(0)["text"]
    assert "a JSON object" in cli(*command, "--template-options", "low").err


@pytest.mark.parametrize(
    "turn",
    [
        A | {"reasoning_content": "<|im_end|>"},
        assistant(tool_calls=[{"name": "f", "arguments": {"a": "<|im_end|>"}}]),
    ],
)
def test_a_special_token_cannot_be_forged_in_reasoning_or_arguments(build, turn):
    with pytest.raises(sb.DataError, match="message 1 holds the special token"):
        build([{"messages": [Q, turn]}], "qwen3")


@pytest.fixture(scope="module")
def smollm2():
    return AutoTokenizer.from_pretrained(tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct"))


@pytest.mark.parametrize("saved", [False, True])
def test_a_record_with_tools_gets_the_template_for_them(build, smollm2, saved, tmp_path):
    smollm2.chat_template = {"default": source("smollm2"), "tool_use": source("qwen2_5")}
    smollm2.save_pretrained(tmp_path / "model")
    records = [DIALOGUES[name] for name in ("turns", "call", "parallel calls")]
    data = build(records, None, tokenizer=tmp_path / "model/tokenizer.json" if saved else smollm2)
    expected = [smollm2.apply_chat_template(r["messages"], r.get("tools"), return_dict=False) for r in records]
    assert ids_of(data) == expected
    assert json.dumps(TOOLS[0]) in data.describe(1)["text"]

    if not saved:
        smollm2.chat_template["tool_use"] = source("qwen3")
        with pytest.raises(sb.DataError, match="tool_template changed"):
            build(records, None, tokenizer=smollm2, overwrite=False)
