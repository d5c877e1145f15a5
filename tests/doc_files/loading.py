import snugbatch as sb


def prepare(folder):
    for name, line in [("books", "It was a dark night. "), ("code", "x += 1; ")]:
        records = [{"text": line * (number % 10 + 1)} for number in range(200)]
        sb.Tokens.build(records, folder / f"{name}.store", tokenizer="bytes")
