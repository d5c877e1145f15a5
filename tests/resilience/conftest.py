import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import snugbatch as sb
from tests.resilience.corpora import CORPORA, NEW, OLD, Corpus, stored_bytes


@dataclass(frozen=True)
class Edition:
    """An input with its clean build. Tests copy them, and change neither."""

    inputs: Path
    store: Path
    fingerprint: str
    epoch: list[str]
    files: dict[str, bytes]

    def is_in(self, store, corpus):
        data = sb.open_store(store)
        return data.fingerprint == self.fingerprint and corpus.epoch(data) == self.epoch


@dataclass(frozen=True)
class Kind:
    name: str
    corpus: Corpus
    old: Edition
    new: Edition

    def old_store(self, path):
        return Path(shutil.copytree(self.old.store, path))

    def build_new(self, out, **options):
        return self.corpus.build(self.new.inputs, out, **options)

    def found_in(self, store):
        """Which store is there, whole: "old", "new" or "none"."""
        if not (store / "manifest.json").exists():
            with pytest.raises(sb.DataError, match=r"no such store|has no manifest\.json"):
                sb.open_store(store)
            return "none"
        if self.old.is_in(store, self.corpus):
            return "old"
        assert self.new.is_in(store, self.corpus)
        return "new"


@pytest.fixture(scope="session")
def kinds(tmp_path_factory):
    def edition(corpus, number):
        folder = tmp_path_factory.mktemp("edition")
        data = corpus.build(corpus.write(folder / "inputs", number), folder / "store")
        return Edition(folder / "inputs", data.path, data.fingerprint, corpus.epoch(data), stored_bytes(data.path))

    class Kinds(dict):
        def __missing__(self, name):
            corpus = CORPORA[name]
            return self.setdefault(name, Kind(name, corpus, edition(corpus, OLD), edition(corpus, NEW)))

    return Kinds()


@pytest.fixture(params=CORPORA)
def kind(request, kinds):
    return kinds[request.param]


@pytest.fixture
def tokens(kinds):
    return kinds["tokens"]
