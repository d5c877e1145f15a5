from tests.integrations.losses import PREFERENCES, tokenizer
from tests.integrations.tiny import tiny_model
from tests.tokens.twins import write_jsonl


def prepare(folder):
    write_jsonl(folder / "pairs.jsonl", [{**pair, "margin": None} for pair in PREFERENCES])
    tokenizer().save_pretrained(folder / "my-model")
    tiny_model().save_pretrained(folder / "my-model")
