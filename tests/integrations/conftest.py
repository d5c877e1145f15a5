import pytest

from tests.integrations.tiny import build_store


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return build_store(tmp_path_factory.mktemp("tiny") / "store")
