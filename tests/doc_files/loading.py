import snugbatch as sb


def prepare(folder):
    records = [{"text": f"Record {number}. " * (1 + number % 9)} for number in range(400)]
    sb.Tokens.build(records, folder / "store", tokenizer="bytes", jobs=1)
