import pytest

import snugbatch as sb
from tests.images.pictures import scene, write_files


@pytest.fixture
def build(tmp_path):
    """Builds from an annotation file's content. `a.png`, `b.png` and `c.png` are 40, 100 and 100 wide at height 32."""
    write_files(tmp_path, {"a.png": scene(40, 32).convert("L"), "b.png": scene(150, 48), "c.png": scene(200, 64, 1)})

    def built(annotations, out="store", **options):
        return sb.Lines.build(
            write_files(tmp_path, {"labels.txt": annotations}) / "labels.txt", tmp_path / out, **options
        )

    return built
