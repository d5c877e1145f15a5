"""Made the store that later releases must open, once: `python -m tests.vision.released_store`."""

import io
from pathlib import Path

import snugbatch as sb
from tests.vision.tiny import dialogue, picture, processor

FIXTURE = Path(__file__).parents[1] / "fixtures/vision/format-1"


def build(out):
    picture(9, 20).save(embedded := io.BytesIO(), "BMP")
    records = [dialogue("<image>or<image>", "No", images=["a.png", embedded.getvalue()]), dialogue("Hi", "Yes")]
    return sb.Tokens.build(records, out, processor=processor("qwen2_vl"), root=FIXTURE)


if __name__ == "__main__":
    FIXTURE.mkdir(parents=True)
    picture(24, 16).save(FIXTURE / "a.png")
    build(FIXTURE / "store")
    (FIXTURE / "store/sources.json").unlink()  # It has this machine's paths.
