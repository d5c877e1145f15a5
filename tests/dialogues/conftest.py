import warnings

import pytest

import snugbatch as sb
from tests.dialogues.templates import source

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>"]


@pytest.fixture(scope="session")
def tokenizer():
    return sb.Tokenizer.train(texts=["x"], vocab_size=260, unit="byte", special=SPECIAL)


@pytest.fixture
def build(tmp_path, tokenizer):
    """With a template of TRL's, by name. The warnings are in the store's `problems`."""

    def run(records, template="qwen2_5", **options):
        options = {"tokenizer": tokenizer, "chat_template": template and source(template), "overwrite": True, **options}
        with warnings.catch_warnings(action="ignore", category=sb.DataWarning):
            return sb.Tokens.build(records, tmp_path / "store", **options)

    return run
