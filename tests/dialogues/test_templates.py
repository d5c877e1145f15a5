"""Every template in TRL's package, against transformers."""

import re
from contextlib import suppress
from datetime import date, datetime
from functools import cache

import numpy as np
import pytest
from transformers import AutoTokenizer

from snugbatch.chat import ChatTemplate
from snugbatch.core.problems import BadRecordError
from snugbatch.dialects.token_records import read_record
from snugbatch.inputs.records import Record
from tests.dialogues.templates import DIALOGUES, NAMES, TOKENS, reference, source, transformers_renders
from tests.hub import tokenizer_folder

#: By the start of a template's name, where our loss and that of its `_training` form differ, and why.
ONLY_THEIRS = {
    "": r"\n",  # The line end after the stop token, which the model never writes.
    "phi": r"\n?</s>",  # Likewise the EOS that Phi adds after a whole conversation.
    "nemotron": r"<think>",  # These two are a part of the generation prompt.
    "gemma4_v10": r"<\|channel>thought\n",
}
ONLY_OURS = {
    "qwen3": r"\n|[\w ,]+\.\n</think>\n\n",  # What follows `<think>\n`, with which the generation prompt starts.
    "deepseekv4": r"</think>",  # Likewise.
    "laguna": r"<think>\n[\w ,]+\.\n</think>",  # Reasoning, which their mask leaves out unless thinking is on.
    "minicpm": r"[\w ,]+\.\n</think>\n\n",  # Likewise.
    "diffusion_gemma": r"<\|turn>model\n",  # A header after a tool's result, where the generation prompt has none.
}


def texts_of(message):
    calls = [call["function"] for call in message.get("tool_calls", [])]
    said = [message.get(key) for key in ("content", "reasoning_content", "thinking")]
    return [text for text in said if text] + [value for call in calls for value in call["arguments"].values()]


def must_survive(messages):
    return [
        text
        for message in messages
        if message["role"] == "assistant"
        for text in texts_of(
            {"tool_calls": message["tool_calls"]} if "tool_calls" in message else {"content": message["content"]}
        )
    ]


def runs_only_in(text, spans, others):
    places = {i for span in spans for i in range(*span)} - {i for span in others for i in range(*span)}
    return set("".join(text[i] + "\0" * (i + 1 not in places) for i in sorted(places)).split("\0")) - {""}


def explained(name, reasons):
    return re.compile("|".join(pattern for start, pattern in reasons.items() if name.startswith(start)) or "(?!)")


@cache
def renderings(name):
    template, found = ChatTemplate(source(name), TOKENS, [], date=datetime.now()), dict.fromkeys(DIALOGUES)
    for key, record in DIALOGUES.items():
        with suppress(BadRecordError):
            found[key] = template.render(read_record(Record(record), None, has_template=True))
    return found


@pytest.mark.parametrize("name", NAMES)
def test_text_and_loss(name):
    for key, ours in renderings(name).items():
        messages, tools = DIALOGUES[key]["messages"], DIALOGUES[key].get("tools")
        given, text, their_spans = reference(name, messages, tools, must_survive(messages))
        assert (ours and ours.text) == text, (
            f"{key}: a refusal is right only if transformers refuses or loses an answer"
        )
        if ours is None:
            continue
        trained = "\0".join(text[start:end] for start, end in ours.spans)
        for turn, message in enumerate(messages):
            wanted = message["role"] == "assistant" and message.get("weight") != 0
            for said in texts_of(message):
                assert (said in trained) == (wanted and said in text), (key, said)
                assert (said in [trace.text for trace in ours.lost]) == (said not in text), (key, said)
            prompt = wanted and transformers_renders(name, given[:turn], tools, add_generation_prompt=True)
            if prompt and text.startswith(prompt[0]):
                assert len(prompt[0]) in [start for start, _ in ours.spans], (key, turn)
        assert ours.stops != (name.startswith("glm") and not name.endswith("_training")), key
        if their_spans and key != "weight":
            for run in runs_only_in(text, their_spans, ours.spans):
                assert explained(name, ONLY_THEIRS).fullmatch(run), (key, run)
            for run in runs_only_in(text, ours.spans, their_spans):
                assert explained(name, ONLY_OURS).fullmatch(run), (key, run)


def test_the_ids_and_their_flags(build):
    """With the control tokens of these templates added to a published tokenizer."""
    names = ["qwen3_training", "gemma4_v10", "gptoss", "glm4moe", "llama3_1", "deepseekv4_1_flash", "mistral_large_4"]
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct"), **TOKENS)
    texts = [rendering.text for name in names for rendering in renderings(name).values() if rendering]
    tokenizer.add_tokens(sorted(set(re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", "".join(texts)))))
    for name in names:
        built = {key: rendering for key, rendering in renderings(name).items() if rendering}
        records = [DIALOGUES[key] for key in built]
        data = build(records, name, tokenizer=tokenizer, date=date.today(), eos=False)
        lines = [data.place(index)[1] for index in range(len(data))]
        for line, (record, rendering) in enumerate(zip(records, built.values(), strict=True), 1):
            if lines.count(line) > 1:  # It has a sample for each turn's reasoning, which has tests of its own.
                continue
            sample = data[lines.index(line)]
            options = {"tools": record.get("tools"), "chat_template": source(name), "return_dict": False}
            assert sample["tokens"].tolist() == tokenizer.apply_chat_template(record["messages"], **options)
            places = tokenizer(rendering.text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
            flags = [any(start < last and first < end for start, end in rendering.spans) for first, last in places]
            assert np.array_equal(sample["loss_mask"], flags)
