"""Conventions that no dialect knows are refused, or built rightly."""

import copy

import pytest

import snugbatch as sb
from tests.dialogues.templates import assistant, call, result, trained, user

HI, HELLO = user("Hi"), assistant("Hello")
PLAIN = {"messages": [HI, HELLO]}
SENTENCE = "The harbour freezes in January, and the ferries wait until the thaw."
VALID = [
    {"messages": [HI, assistant("Wait", tool_calls=[call("weather", city="Oslo")]), result("weather", "Snow"), HELLO]},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
    {"prompt": [user([{"type": "text", "text": "Hi"}])], "completion": [assistant([{"type": "text", "value": "Yes"}])]},
    {"instruction": "Why?", "output": "Because.", "history": [HI, HELLO]},
    {
        "messages": [
            HI,
            assistant([{"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}]),
            user([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Snow"}]}]),
            assistant(function_call={"name": "clock", "arguments": {"zone": "CET"}}),
        ]
    },
]


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(inner)


@pytest.mark.parametrize("key", ["aside", "text", "function", "arguments", "tools"])  # The template has these words.
def test_a_key_at_any_place_is_in_the_sample_or_refused(build, key):
    records = []
    for valid in VALID:
        for place in range(1, len(list(objects_in(valid)))):
            records.append(record := copy.deepcopy(valid))
            if key in (inner := list(objects_in(record))[place]):
                records.pop()
            inner[key] = "Psst"
    data = build([*records, *[PLAIN] * len(records)], skip_bad=True)
    refused = {problem.line for problem in data.problems if problem.severity == "error"}
    assert len(data) == 2 * len(records) - len(refused) > len(records)
    assert all("Psst" in data.describe(index)["text"] for index in range(len(records) - len(refused)))
    assert len(build(VALID)) == len(VALID)


def test_a_key_that_the_template_writes_is_read(build):
    template = "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.mood }}\n{{ m.content }}<|im_end|>{% endfor %}"
    data = build([{"messages": [HI | {"mood": "calm"}, HELLO]}], chat_template=template)
    assert "user calm" in data.describe(0)["text"] and not data.summary()["unused_fields"]


@pytest.mark.parametrize(
    ("record", "key"),
    [
        ({"messages": [HI, HELLO | {"masked": True}]}, "messages.masked"),
        ({"messages": [HI, HELLO | {"has_loss": False}]}, "messages.has_loss"),
        ({"messages": [HI, HELLO | {"refusal": "I cannot."}]}, "messages.refusal"),
        ({"messages": [user([{"type": "text", "text": "Hi", "quote": "x"}]), HELLO]}, "messages.content.quote"),
        ({**PLAIN, "audios": ["a.wav"]}, "audios"),
        ({**PLAIN, "video": "clips/7"}, "video"),
        ({**PLAIN, "image_url": "https://a.example/7"}, "image_url"),
        ({**PLAIN, "objects": {"bbox": [[1, 2, 3, 4]]}}, "objects"),
        ({**PLAIN, "available_tools": '[{"name": "clock"}]'}, "available_tools"),
        ({**PLAIN, "system_message": "Be brief."}, "system_message"),
        ({**PLAIN, "label": 0}, "label"),
        ({**PLAIN, "prompt": "Another question"}, "prompt"),
        ({"messages": [HI, HELLO, user("Why?")], "target": "Because."}, "target"),
        ({"instruction": "", "query": "Hi", "output": "Hello"}, "query"),
        ({"question": "Hi", "answer": "Hello", "passage": SENTENCE}, "passage"),
        ({"question": "Hi", "answer": "Hello", "choices": ["Hello", "Bye"]}, "choices"),
        ({"question": "Hi", "answer": "Hello", "B": "Bye"}, "B"),
        ({"question": "Hi", "answer": "Hello", "option1": "Bye"}, "option1"),
        ({"instruction": "Hi", "output": "Hello", "response": "Bye"}, "response"),
        ({"prompt": "Hi", "completion": "Hello", "history": [["a", "b"]]}, "history"),
    ],
)
def test_what_may_be_a_part_of_a_dialogue_is_refused_until_it_is_ignored(build, record, key):
    with pytest.raises(sb.DataError, match=rf"ignore=\['{key}'\] \(--ignore {key}\)"):
        build([record])
    assert trained(build([record], ignore=[key])) == ["Hello<|im_end|>"]


def test_what_describes_a_dialogue_needs_no_option(build):
    records = [
        {**PLAIN, "prompt": "Hi", "prompt_id": "7a", "id": 1, "source": "forum", "note": SENTENCE},
        {"conversations": VALID[1]["conversations"], "category": "talk", "model": "m", "system_prompt": "", **PLAIN},
        {"instruction": "Hi", "context": "", "response": "Hello", "category": "open_qa", "difficulty": "easy"},
        {**PLAIN, "metadata": {"raters": [1, 2]}, "scores": [4, 5], "images": [], "tags": ["greeting"], "weight": 1},
        {"messages": [HI | {"id": "m1", "timestamp": 5}, HELLO | {"refusal": None, "annotations": []}]},
    ]
    data = build(records)
    assert [trained(data, index) for index in range(len(data))] == [["Hello<|im_end|>"]] * len(records)
    assert trained(build([{"traj": [HI, HELLO], "info": {"task": [1]}}], field="traj")) == ["Hello<|im_end|>"]
