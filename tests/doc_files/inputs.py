import gzip


def prepare(folder):
    (folder / "corpus").mkdir()
    (folder / "corpus/README.md").write_text("Not data.\n", "utf-8")
    (folder / "corpus/news.jsonl.gz").write_bytes(
        gzip.compress(b'{"text": "Rain today."}\n{"text": "Sun tomorrow."}\n')
    )
    (folder / "corpus/poem.txt").write_text("One line,\nand another.\n\nA second verse.\n", "utf-8")
    (folder / "reviews.csv").write_text("Reviews\nStars;Body\n4,5;Très bon café\n", "cp1252")
    (folder / "splits").mkdir()
    for split in ("train", "test"):
        (folder / f"splits/{split}.jsonl").write_text(f'{{"text": "A text to {split} on."}}\n')
