import warnings
from importlib.util import find_spec

import pytest

from tests.integrations import sharing
from tests.integrations.losses import build_stores
from tests.integrations.tiny import build_store

# Once installed, DeepSpeed is imported by every run of Trainer, so it is no test dependency. Its tests say how to run.
collect_ignore = [] if find_spec("deepspeed") else ["test_deepspeed.py"]


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return build_store(tmp_path_factory.mktemp("tiny") / "store")


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    with warnings.catch_warnings():  # The first test to ask may be one that makes errors of warnings.
        warnings.filterwarnings("ignore", ".*'WordLevel', so Hugging Face's runs this tokenizer")
        return sharing.build_stores(build_stores(tmp_path_factory.mktemp("losses")))
