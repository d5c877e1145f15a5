import json

import pytest

import snugbatch as sb
from snugbatch.storage.manifest import FORMAT_VERSION
from tests.released_stores import FIXTURES, contents, opened

STORES = sorted(manifest.parent for manifest in FIXTURES.glob("*/*/manifest.json"))


def test_the_current_format_has_a_fixture_of_each_kind():
    current = {opened(store).kind for store in STORES if store.parent.name == f"format-{FORMAT_VERSION}"}
    assert current == {"tokens", "preferences", "pairs", "lines", "images", "records"}


@pytest.mark.parametrize("store", STORES, ids=lambda store: f"{store.parent.name}/{store.name}")
def test_a_released_store_opens_whole(store, cli):
    data = opened(store)
    assert contents(data) == json.loads((store.parent / "expected.json").read_text("utf-8"))[store.name]

    photos = isinstance(data, sb.Images)
    strategy = sb.AspectBuckets(16, 1, multiple_of=8) if photos else sb.Padded(batch_size=1)
    assert len(list(sb.Loader(data, strategy, shuffle=False, workers=0))) == len(data)
    assert cli("check", store, *(["--root", store.parent / "photos"] * photos)).status == 0
