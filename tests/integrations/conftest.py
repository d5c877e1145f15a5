import warnings

import pytest

from tests.integrations.losses import build_stores
from tests.integrations.tiny import build_store


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return build_store(tmp_path_factory.mktemp("tiny") / "store")


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    with warnings.catch_warnings():  # The first test to ask may be one that makes errors of warnings.
        warnings.filterwarnings("ignore", ".*'WordLevel', so Hugging Face's runs this tokenizer")
        return build_stores(tmp_path_factory.mktemp("losses"))
