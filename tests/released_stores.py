"""Makes the fixtures that later releases must open: `python -m tests.released_stores`, once for each format version."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import snugbatch as sb
from snugbatch.storage.manifest import FORMAT_VERSION
from tests.resilience.corpora import CORPORA, OLD

FIXTURES = Path(__file__).parent / "fixtures/stores"


def opened(store):
    return sb.open_store(store, **({"root": store.parent / "photos"} if store.name == "images" else {}))


def contents(data):
    """Every sample, size, repeat and problem, as JSON gives them back."""
    samples = [{key: np.asarray(value).tolist() for key, value in sample.items() if key != "path"} for sample in data]
    found = {
        "fingerprint": data.fingerprint,
        "sizes": data.sizes().tolist(),
        "repeats": np.asarray(data.repeats()).tolist(),
        "samples": samples,
        "places": [data.place(index) if data.kind != "images" else None for index in range(len(data))],
        "problems": [str(problem) for problem in data.problems],
    }
    if isinstance(data, sb.Tokens):
        found["texts"] = [data.decode(sample["tokens"]) for sample in data]
    if isinstance(data, sb.Lines | sb.Images):
        found["colours"] = [data.image(index).convert("RGB").getpixel((0, 0)) for index in range(len(data))]
    return json.loads(json.dumps(found))


@contextmanager
def as_first_released(store, monkeypatch):
    """A build into `store` in this block reads as the first release did, and leaves a store that looks like its."""
    with monkeypatch.context() as patches:
        patches.setattr("snugbatch.building.released.keeps_released_store", lambda *_: True)
        yield
    monkeypatch.setattr("snugbatch.building.released._NEWER_NOTES", ())
    sources = json.loads((store / "sources.json").read_text())
    del sources["read_fields"]
    (store / "sources.json").write_text(json.dumps(sources))


def make_speech_and_cache(folder):
    """One clip is stored in 16 bits and one in 32, and the cache has repeats."""
    clips = [{"audio": {"array": samples, "sampling_rate": 8000}} for samples in ([0.5, -0.25, 0.0], [0.1, 1.5])]
    speech = sb.Records.build(clips, folder / "speech", fields={"audio": sb.fields.Audio(sample_rate=8000)})

    def doubled(batch):
        return {"x": 2 * batch["audio"], "x_lengths": batch["audio_lengths"], "first": batch["audio"][:, :2]}

    loader = sb.Loader(sb.Mix([speech], by="samples", total=5), sb.Padded("1s"))
    sb.Records.compute(loader, folder / "cache", doubled, version="1")


def make(folder):
    folder.mkdir(parents=True)  # An earlier version's fixtures are never made again.
    with tempfile.TemporaryDirectory() as scratch:
        for kind, corpus in CORPORA.items():
            inputs = folder / "photos" if kind == "images" else Path(scratch, kind)
            corpus.build(corpus.write(inputs, OLD), folder / kind)
    tokenizer = sb.Tokenizer.train(texts=["low lower పుస్తకం"], vocab_size=275, special=["</s>"])
    records = [{"prompt": "low", "completion": " lower"}, {"text": ""}, {"text": "పుస్తకం!"}]
    sb.Tokens.build(records, folder / "tokenized", tokenizer=tokenizer, eos=True, skip_bad=True)
    pairs = [{"prompt": "low", "chosen": " lower", "rejected": other} for other in (" low", " lower")]
    sb.Preferences.build(pairs, folder / "preferences", tokenizer=tokenizer)
    make_speech_and_cache(folder)
    for sources in folder.glob("*/sources.json"):  # which hold this machine's paths
        sources.unlink()
        (sources.parent / "problems.jsonl").unlink()
    stores = sorted(manifest.parent for manifest in folder.glob("*/manifest.json"))
    lines = [f"{json.dumps(store.name)}: {json.dumps(contents(opened(store)))}" for store in stores]
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    make(FIXTURES / f"format-{FORMAT_VERSION}")
