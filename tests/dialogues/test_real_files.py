"""Files that others wrote, in the conventions that fine-tuning data comes in."""

import json

import pytest

import snugbatch as sb
from tests.dialogues.templates import trained, warnings_of
from tests.hub import tokenizer_folder


def records_of(file):
    text = file.read_text("utf-8")
    return json.loads(text) if file.suffix == ".json" else [json.loads(line) for line in text.splitlines()]


def said_in(record):
    """The assistant's answers and the names of its calls, and the texts of the others."""
    if "output" in record:
        return [record["output"]], [record["instruction"]]
    answers, others = [], []
    for turn in record.get("messages") or record["conversations"]:
        role, content = turn.get("role") or turn["from"], turn.get("content") or turn.get("value") or []
        kind = "tool_call" if role == "function_call" else "text"
        parts = content if isinstance(content, list) else [{"type": kind, "value": content}]
        texts = [part["value"] for part in parts if part["type"] == "text"]
        texts += [json.loads(part["value"])["name"] for part in parts if part["type"] == "tool_call"]
        texts += [call["function"]["name"] for call in turn.get("tool_calls", [])]
        (answers if role in ("assistant", "gpt", "function_call") else others).extend(texts)
    return answers[-1:] if "label" in record else answers, others


@pytest.mark.parametrize(
    ("name", "options", "warned"),
    [
        ("alpaca_en_demo.json", {}, []),
        ("glaive_toolcall_en_demo.json", {}, []),
        ("v1_sft_demo.jsonl", {}, []),
        ("stock_toolcall_validation.jsonl", {}, []),
        ("kto_en_demo.json", {"keep": ["label"]}, []),
        ("mllm_demo.json", {"ignore": ["images"]}, []),
    ],
)
def test_every_answer_is_in_its_sample_with_loss(build, outside_data, name, options, warned):
    data = build(file := outside_data / "dialogues" / name, "qwen3", **options)
    for index, record in zip(range(len(data)), records_of(file), strict=True):
        spans = data.describe(index)["spans"]
        with_loss, without = ("\0".join(text for text, flag in spans if flag == wanted) for wanted in (True, False))
        answers, others = said_in(record)
        assert all(text.strip() in with_loss for text in answers)
        assert all(text in without for text in others)
    assert all(word in warning for word, warning in zip(warned, warnings_of(data), strict=True))


def test_bad_answers_and_preferences_are_refused_with_advice_that_works(build, outside_data):
    with pytest.raises(sb.DataError, match=r"(?s)an answer to avoid.*150 errors"):
        build(outside_data / "dialogues/kto_en_demo.json")
    assert len(build(outside_data / "dialogues/kto_en_demo.json", skip_bad=True)) == 150
    with pytest.raises(sb.DataError, match=r"(?s)--field chosen.*300 errors"):
        build(file := outside_data / "dialogues/dpo_en_demo.json")
    data = build(file, field="chosen")
    for index, record in enumerate(records_of(file)):
        assert trained(data, index) == [record["chosen"]["value"] + "<|im_end|>"]


def test_alpaca_needs_no_further_option(cli, outside_data, tmp_path):
    model = tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    built = cli("build", "tokens", outside_data / "dialogues/alpaca_en_demo.json", "--tokenizer", model, "-o", tmp_path)
    assert built.status == 0
    assert "Alpaca" in built.err
    shown = cli("show", tmp_path).out
    assert "user\nDescribe a process of making crepes.<|im_end|>\n<|im_start|>assistant\n⟦Making crepes" in shown


def test_no_prompt_that_one_file_holds_out_is_trained_on_from_another(build, outside_data):
    alpaca, other = (build(outside_data / "dialogues" / name) for name in ("alpaca_en_demo.json", "v1_sft_demo.jsonl"))
    assert (len(alpaca), len(other)) == (999, 500)
    held_out = alpaca.split(0.05)[1]
    assert len(held_out.overlap(other)) and not len(held_out.overlap(other.split(0.05)[0]))
