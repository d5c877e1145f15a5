from tests.bpe.samples import corpus


def prepare(folder):
    (folder / "corpus.txt").write_text("\n".join(corpus()), "utf-8")
