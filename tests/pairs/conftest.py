from functools import partial

import pytest

import snugbatch as sb
from tests.pairs.corpus import build, every_piece, frames, segmenter, sentences, with_codes


@pytest.fixture(scope="session")
def signs(tmp_path_factory):
    """The path of 120 pairs in SLTUNET's dialect. Every third is text alone, and the others have three variants.

    Features start with 10 × their key, plus 1 to 3 for a variant, which has that many more frames than the plain key.
    """
    folder, segment = tmp_path_factory.mktemp("signs"), segmenter().process_line
    source = [
        f"{i} {segment(line)}" if i % 3 else f"-1 <aug> {segment(line)}" for i, line in enumerate(sentences(120, 1, 4))
    ]
    features = {
        f"{i}{suffix}": frames(30 + i % 17 + extra, 10 * i + extra)
        for i in range(120)
        for extra, suffix in enumerate(["", "_0", "_1", "_2"])
    }
    options = with_codes(folder, ["<aug>", *every_piece()])
    return build(folder, source, map(segment, sentences(120, 2)), features=features, dialect="sltunet", **options).path


@pytest.fixture
def small_parts(monkeypatch):
    """Makes many shards of little input."""
    monkeypatch.setattr(sb.Pairs, "build", partial(sb.Pairs.build, shard_bytes=200))
    monkeypatch.setattr("snugbatch.inputs.compression.CHUNK_BYTES", 64)
