import json
from types import SimpleNamespace

import numpy as np
import pytest

import snugbatch as sb
from tests.dialogues.templates import assistant, source, user, warnings_of
from tests.hub import tokenizer_folder

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}</>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
ASKED, GOOD, BAD = "Cold?", "Very.", "No idea."
PROMPT = f"<user>{ASKED}</>\n<assistant>"
EARLIER = [user("Hi"), assistant("Hello")]


@pytest.fixture
def build(tmp_path):
    def build(records, **options):
        options = {"tokenizer": "bytes", "chat_template": TEMPLATE, "overwrite": True, "jobs": 1} | options
        return sb.Preferences.build(records, tmp_path / "store", **options)

    return build


def texts(data):
    return [data.describe(0)[part] for part in ("prompt", "chosen", "rejected")]


def shared(role, text):
    return {"from": role, "value": text}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("record", "before"),
    [
        ({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, ""),
        ({"question": ASKED, "system": "Be brief", "chosen": GOOD, "rejected": BAD}, "<system>Be brief</>\n"),
        ({"prompt": [user(ASKED)], "chosen": [assistant(GOOD)], "rejected": [assistant(BAD)]}, ""),
        ({"prompt": json.dumps([user(ASKED)]), "chosen": json.dumps([assistant(GOOD)]), "rejected": BAD}, ""),
        (
            {"conversations": [shared("human", ASKED)], "chosen": shared("gpt", GOOD), "rejected": shared("gpt", BAD)},
            "",
        ),
        ({"prompt": str([user(ASKED)]), "chosen": str([assistant(GOOD)]), "rejected": BAD}, ""),
        (
            {
                "input": {"messages": [user(ASKED)], "tools": [], "parallel_tool_calls": True},
                "preferred_output": [assistant(GOOD)],
                "non_preferred_output": [assistant(BAD)],
            },
            "",
        ),
        ({"instruction": ASKED, "history": [["Hi", "Hello"]], "chosen": GOOD, "rejected": BAD}, "earlier"),
        (
            {"chosen": [*EARLIER, user(ASKED), assistant(GOOD)], "rejected": [*EARLIER, user(ASKED), assistant(BAD)]},
            "earlier",
        ),
        ({"prompt": ASKED, "chosen": [user(ASKED), assistant(GOOD)], "rejected": [user(ASKED), assistant(BAD)]}, ""),
        (
            {"prompt": EARLIER, "chosen": [user(ASKED), assistant(GOOD)], "rejected": [user(ASKED), assistant(BAD)]},
            "earlier",
        ),
    ],
)
def test_every_convention_gives_the_same_pair(build, record, before):
    before = before.replace("earlier", "<user>Hi</>\n<assistant>Hello</>\n")
    assert texts(build([record])) == [before + PROMPT, f"{GOOD}</>\n", f"{BAD}</>\n"]


def test_plain_text_with_and_without_a_prompt(build):
    data = build([{"prompt": "1+1=", "chosen": 2, "rejected": '{"a": 3}'}], chat_template=None, eos=10)
    assert texts(data) == ["1+1=", "2\n", '{"a": 3}\n']
    data = build([{"chosen": "Human: Cold? Assistant: Very.", "rejected": "Human: Cold? Assistant: No."}], eos=10)
    assert texts(data) == ["Human: Cold? Assistant: ", "Very.\n", "No.\n"]
    assert data.summary()["guesses"] == {"the prompt is what 'chosen' and 'rejected' both start with": 1}


def test_bad_records_are_all_named(build):
    records = [
        {"prompt": ASKED, "chosen": GOOD},
        {"chosen": assistant(GOOD), "rejected": assistant(BAD)},
        {"messages": EARLIER, "chosen": GOOD, "rejected": BAD},
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD, "images": ["a.png"]},
        {"prompt": [user([{"type": "image"}])], "chosen": GOOD, "rejected": BAD},
        {"prompt": ASKED, "chosen": [], "rejected": BAD},
        {"prompt_ids": [1], "chosen_ids": [-2], "rejected_ids": [3]},
    ]
    with pytest.raises(sb.DataError) as caught:
        build(records)
    faults = [
        "no 'rejected'",
        "has no prompt",
        "ends with the assistant's turn",
        "has images",
        "has images",
        "'chosen' is []",
        "-2 is",
    ]
    found = [
        (problem.line, fault in problem.message) for problem, fault in zip(caught.value.problems, faults, strict=True)
    ]
    assert found == [(line, True) for line in range(1, 8)]


@pytest.mark.filterwarnings("ignore")
def test_identical_answers_are_counted_and_an_unread_margin_is_refused(build):
    records = [{"prompt": ASKED, "chosen": GOOD, "rejected": other, "margin": 1} for other in (BAD, GOOD, GOOD)]
    with pytest.raises(sb.DataError, match=r"'margin' in 3 records.*keep=\['margin'\]"):
        build(records)
    data = build(records, keep=["margin"])
    [identical] = data.problems
    assert (identical.line, data.summary()["identical"]) == (2, 2)
    assert "are identical in 2 records" in identical.message


@pytest.mark.parametrize("prompt", [{}, {"prompt": ""}])
def test_answers_to_nothing_are_doubted(build, prompt):
    with pytest.warns(sb.DataWarning, match="the two answers have no prompt in 1 record"):
        build([{**prompt, "chosen": GOOD, "rejected": BAD}])


def test_a_prompt_under_another_name_is_refused_until_it_is_renamed(build):
    records = [{"query": ASKED, "chosen": GOOD, "rejected": BAD}]
    with pytest.raises(sb.DataError, match="nothing reads 'query'"):
        build(records)
    assert texts(build(records, rename={"query": "prompt"}))[0] == PROMPT


def test_a_whole_dialogue_beside_a_bare_answer_is_refused(build):
    with pytest.raises(sb.DataError, match="give both in the same form"):
        build([{"chosen": [user(ASKED), assistant(GOOD)], "rejected": [assistant(BAD)]}])


def test_whole_texts_with_a_common_start_may_have_a_description(build):
    data = build([{"chosen": f"{ASKED} {GOOD}", "rejected": f"{ASKED} {BAD}", "subset": "helpful"}])
    assert data.summary()["unused_fields"] == {"subset": 1}


def test_only_what_the_model_writes_is_in_the_completion_mask(build):
    chosen = [assistant("Wait"), {"role": "tool", "content": "Snow"}, assistant("Hm", weight=0), assistant(GOOD)]
    for record in ({"prompt": ASKED, "chosen": chosen}, {"chosen": [user(ASKED), *chosen]}):
        rejected = BAD if "prompt" in record else [user(ASKED), assistant(BAD)]
        [batch] = sb.Loader(build([{**record, "rejected": rejected}]), sb.Padded(batch_size=1))
        written = bytes(batch["input_ids"][0][batch["completion_mask"][0] == 1].tolist()).decode()
        assert written.replace("</>", " ").split() == ["Wait", GOOD]


def tokenized(*pairs):
    return [
        {"prompt_ids": [1] * prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        for prompt, chosen, rejected in pairs
    ]


def test_a_batch_has_the_chosen_and_then_the_rejected(build):
    data = sb.Preferences(build(tokenized((1, [2], [3, 0, 5, 6]), (2, [7], [8]))).path, pad_id=9)
    [batch] = sb.Loader(data, sb.Padded(24, max_length=4, overlong="truncate", tail="fill"), shuffle=False)
    assert (batch["indices"][:2].tolist(), batch["loss_weights"].tolist()) == ([1, 0], [1, 1, 0])
    real = [0, 1, 3, 4]
    assert batch["input_ids"][real].tolist() == [[1, 1, 7, 9], [1, 2, 9, 9], [1, 1, 8, 9], [1, 3, 0, 5]]
    assert batch["attention_mask"][real].tolist() == [[1, 1, 1, 0], [1, 1, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1]]
    assert batch["completion_mask"][real].tolist() == [[0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 1, 1, 1]]
    assert not batch["completion_mask"][[2, 5]].any()


def test_a_cut_that_removes_an_answer_or_the_difference_is_named(build, cli):
    data = build(tokenized((1, [2, 2, 2, 2], [3]), (4, [2], [3]), (2, [5, 5, 2], [5, 5, 3]), (5, [2], [3])))
    with pytest.warns(sb.DataWarning) as caught:
        sb.Loader(data, sb.Padded(64, max_length=4, overlong="truncate"))
    assert "leaves 2 pairs with no answer, the first at <records>:2 (sample 1)" in str(caught[0].message)
    assert "leaves 1 pair with no difference between the answers, the first at <records>:3" in str(caught[1].message)
    planned = cli("plan", data.path, "--budget", 8, "--overlong", "truncate", "--json").json
    assert (planned["no_target"], planned["no_difference"]) == (2, 1)
    with pytest.raises(sb.DataError, match="length 6, but the budget is 11, which holds two rows of 5"):
        sb.Loader(data, sb.Padded(11))
    with pytest.raises(ValueError, match="a pair stays whole; use Padded"):
        sb.Loader(data, sb.Packed(64, method="concat"))


def test_the_budget_covers_both_sides_in_a_mix_and_after_a_resume(build):
    lengths = np.random.default_rng(0).integers(1, 20, (60, 3)).tolist()
    data = build(tokenized(*((prompt, [2] * good, [3] * bad) for prompt, good, bad in lengths)))
    mix = sb.Mix(data.split(0.5))
    begun, resumed = sb.Loader(mix, sb.Padded(201, multiple_of=2)), sb.Loader(mix, sb.Padded(100))
    batches = [batch for _, batch in zip(range(3), begun, strict=False)]
    assert 150 < max(batch["input_ids"].size for batch in batches) <= 201
    resumed.load_state_dict(json.loads(json.dumps(begun.state_dict())))
    batches += (later := list(resumed))
    assert max(batch["input_ids"].size for batch in later) <= 100
    assert sorted(index for batch in batches for index in batch["indices"]) == list(range(60))
    assert sum(batch["attention_mask"].sum() for batch in batches) == data.summary()["tokens"]


def test_the_commands_and_an_export_that_builds_again(tmp_path, cli):
    (tmp_path / "pairs.csv").write_text(f"id,prompt,chosen,rejected\n7,{ASKED},{GOOD},{BAD}\n")
    store, again = tmp_path / "store", tmp_path / "again"
    built = cli("build", "preferences", tmp_path / "pairs.csv", "-o", store, "--tokenizer", "bytes", "--eos", "auto")
    assert "1 sample, 25 tokens" in built.out
    assert BAD in cli("show", store).out
    assert cli("plan", store, "--budget", 64, "--html", tmp_path / "report.html").status == 0
    assert "--budget 64" in (tmp_path / "report.html").read_text("utf-8")
    assert cli("export", store, "-o", tmp_path / "pairs.jsonl").status == 0
    assert cli("build", "preferences", tmp_path / "pairs.jsonl", "-o", again).status == 0
    np.testing.assert_equal(sb.open_store(again)[0], sb.open_store(store)[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("template", [None, "qwen3", "gemma3"])
def test_real_pairs_are_tokenized_and_masked_as_by_trl(build, outside_data, template):
    import datasets
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct"))
    marks = ["<think>", "</think>", "<start_of_turn>"]
    tokenizer.add_special_tokens({"additional_special_tokens": [*marks, "<end_of_turn>"]})
    tokenizer.chat_template = source(template) if template else tokenizer.chat_template
    records = json.loads((outside_data / "dialogues/dpo_en_demo.json").read_text("utf-8"))[: 16 if template else 64]
    data = build(records, tokenizer=tokenizer, chat_template=None)
    assert template or not warnings_of(data)

    def turns(given):
        roles = {"human": "user", "gpt": "assistant", "system": "system"}
        return [{"role": roles[turn["from"]], "content": turn["value"]} for turn in given]

    theirs = [
        {"prompt": turns(one["conversations"]), "chosen": turns([one["chosen"]]), "rejected": turns([one["rejected"]])}
        for one in records
    ]
    options = SimpleNamespace(dataset_num_proc=None, max_length=None)
    theirs = trl.DPOTrainer._prepare_dataset(None, datasets.Dataset.from_list(theirs), tokenizer, options, "all")
    collate = trl.trainer.dpo_trainer.DataCollatorForPreference(tokenizer.pad_token_id)
    for batch in sb.Loader(data, sb.Padded(batch_size=8)):
        for key, expected in collate([theirs[index] for index in batch["indices"].tolist()]).items():
            np.testing.assert_array_equal(batch[key], expected)


def test_a_copy_of_the_chosen_dialogue_and_scores_are_no_warning(build):
    chosen, rejected = ([user(ASKED), assistant(answer)] for answer in (GOOD, BAD))
    record = {"prompt": ASKED, "chosen": chosen, "rejected": rejected, "score_chosen": 8, "score_rejected": 2}
    record["prompt_id"] = "7a"
    assert not build([record | {"messages": chosen}]).problems
    with pytest.raises(sb.DataError, match="nothing reads 'messages'"):
        build([record | {"messages": EARLIER}])
