from functools import cache

import pytest

import snugbatch as sb
from tests.vision.tiny import processor, write_dialogues


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """With train.jsonl and its images."""
    return write_dialogues(tmp_path_factory.mktemp("dialogues")).parent


@pytest.fixture(scope="session")
def store(folder, tmp_path_factory):
    """Those dialogues, built for a family."""

    @cache
    def built(family):
        return sb.Tokens.build(folder / "train.jsonl", tmp_path_factory.mktemp(family), processor=processor(family))

    return built


@pytest.fixture
def build(folder, tmp_path):
    def run(records, family="qwen2_vl", **options):
        options = {"processor": processor(family), "root": folder, "overwrite": True, **options}
        return sb.Tokens.build(records, tmp_path / "store", **options)

    return run
