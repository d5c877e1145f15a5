import snugbatch as sb
from tests.integrations.tiny import tiny_model


def prepare(folder):
    records = [{"text": f"Record {number}. " * (1 + number % 9)} for number in range(40)]
    sb.Tokens.build(records, folder / "store", tokenizer="bytes", jobs=1)
    tiny_model(vocab_size=512).save_pretrained(folder / "my-model")
