from tests.doc_files import ocr, translation
from tests.tokens.twins import write_jsonl


def prepare(folder):
    ocr.prepare(folder)
    translation.prepare(folder)
    for shard in "ab":
        write_jsonl(folder / "vision" / shard / "train.bin", [{"tokens": list(range(512))}] * 14)
