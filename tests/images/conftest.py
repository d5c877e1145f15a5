import pytest

import snugbatch as sb
from tests.images.pictures import write_files


@pytest.fixture
def build(tmp_path):
    def built(files, out="store", **options):
        return sb.Images.build(write_files(tmp_path / "photos", files), tmp_path / out, **options)

    return built
