"""Makes today's build imitate the first release."""

import json
from contextlib import contextmanager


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
