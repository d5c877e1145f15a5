import pytest

from tests.saved import archives


@pytest.fixture(scope="session")
def unmoved(tmp_path_factory):
    """By release, its archive in a folder that the stores take for the one where they were built."""
    folders = {release: tmp_path_factory.mktemp(release).resolve() for release in archives.ARCHIVES}
    for release, folder in folders.items():
        archives.unpack(release, folder)
        archives.replace_paths(folder, archives.ORIGIN, folder.as_posix())
    return folders


@pytest.fixture
def in_place(release, unmoved, monkeypatch):
    """Goes among the release's inputs. Other tests share them."""
    monkeypatch.chdir(unmoved[release] / "inputs")


@pytest.fixture
def moved(release, tmp_path, monkeypatch):
    """Goes among a copy of the release's inputs, which have other paths and times than the stores remember."""
    archives.unpack(release, tmp_path)
    monkeypatch.chdir(tmp_path.resolve() / "inputs")
