"""Prompts to generate from."""

import pytest

import snugbatch as sb
from tests.dialogues.templates import DIALOGUES, TOOLS, assistant, transformers_renders, user, warnings_of

ASKED = [user("Is it cold?")]


def test_a_prompt_is_what_the_template_gives_and_is_padded_on_the_left(build):
    cases = [
        (DIALOGUES["reasoning"], DIALOGUES["reasoning"]["messages"][:-1], "Milder, I hope!"),
        ({"messages": ASKED}, ASKED, ""),
        ({"prompt": "Is it cold?", "reference": "Yes"}, ASKED, "Yes"),
        ({"question": "Is it cold?", "answer": 4}, ASKED, "4"),
        ({"messages": [*ASKED, assistant("No")], "tools": TOOLS}, ASKED, "No"),
    ]
    built = build([record for record, _, _ in cases], "qwen3", prompts=True)
    assert warnings_of(built) == []
    data = sb.Tokens(built.path, extras=["reference"])
    [batch] = sb.Loader(data, sb.Padded(batch_size=5, sort=False, multiple_of=8), shuffle=False, workers=0)
    assert batch.keys() == {"input_ids", "attention_mask", "reference"}
    for row, (record, messages, reference) in enumerate(cases):
        prompt, _ = transformers_renders("qwen3", messages, record.get("tools"), add_generation_prompt=True)
        length = batch["attention_mask"][row].sum()
        assert batch["attention_mask"][row, -length:].all()
        assert data.decode(batch["input_ids"][row, -length:]) == prompt
        assert batch["reference"][row] == data[row]["reference"] == reference


def test_plain_prompts_get_no_eos_and_keep_their_end(build):
    data = build(["Once", {"prompt": "Two"}, {"prompt": "1+1=", "completion": "2"}], False, prompts=True)
    found = [(data.decode(sample["tokens"]), sample["reference"]) for sample in data]
    assert found == [("Once", ""), ("Two", ""), ("1+1=", "2")]
    for strategy in (sb.Packed(64), sb.Padded(64, max_length=3, overlong="truncate")):
        with pytest.raises(ValueError, match="a prompt needs its end"):
            sb.Loader(data, strategy)
