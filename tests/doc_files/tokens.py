import snugbatch as sb
from tests.tokens.twins import write_jsonl


def prepare(folder):
    texts = [f"The {number} green bottles stand on the wall. " * (number % 9 + 1) for number in range(200)]
    write_jsonl(folder / "corpus.jsonl", [{"text": text} for text in texts])
    sb.Tokenizer.train(texts=texts, vocab_size=320, special=["<|endoftext|>"]).save(folder / "tokenizer.json")
