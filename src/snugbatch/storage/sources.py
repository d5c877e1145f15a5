"""`sources.json`: where the inputs were and how they looked, to tell at a glance that nothing has changed.

A store opens without it, and a build without it compares content instead. Since the first release it also has the
counts of the fields that were read, by which `building/released.py` tells the stores of later releases.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

SOURCES = "sources.json"
_FORMAT = "snugbatch sources"


@dataclass(frozen=True)
class SourcesFile:
    fingerprint: str = ""  # of the manifest that this describes
    root: str | None = None  # the folder that a kind's stored paths are relative to
    paths: Mapping[str, str] = field(default_factory=dict)  # by input name, as the user gave them
    stamps: Mapping[str, str] = field(default_factory=dict)  # by input name
    earlier_roots: Mapping[str, str] = field(default_factory=dict)  # by fingerprint
    #: By fingerprint, how many records had each field that was read.
    read_fields: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    def succeeding(self, earlier: "SourcesFile", fingerprint: str) -> "SourcesFile":
        """This file is replaced just before the manifest, so after a crash it must still serve the earlier store."""
        if fingerprint == self.fingerprint:
            return self
        root = earlier.seen_from(fingerprint).root
        roots = {} if root is None or root == self.root else {fingerprint: root}
        read = {fingerprint: earlier.read_fields[fingerprint]} if fingerprint in earlier.read_fields else {}
        return replace(self, earlier_roots=roots, read_fields={**read, **self.read_fields})

    def seen_from(self, fingerprint: str) -> "SourcesFile":
        return replace(self, root=self.earlier_roots.get(fingerprint, self.root))

    def to_bytes(self) -> bytes:
        return json.dumps({"format": _FORMAT, **vars(self)}).encode() + b"\n"


def read_sources(folder: Path) -> SourcesFile:
    """Empty if the file is missing or damaged."""
    try:
        document = json.loads((folder / SOURCES).read_bytes())
        sources = SourcesFile(**{key: value for key, value in document.items() if key != "format"})
        texts = [sources.fingerprint, "" if sources.root is None else sources.root]
        texts += [*sources.paths.values(), *sources.stamps.values(), *sources.earlier_roots.values()]
        if not all(type(number) is int for read in sources.read_fields.values() for number in read.values()):
            return SourcesFile()
        if b"\0" in os.fsencode("".join(texts)):  # No path has one. Whatever is not text fails on the way.
            return SourcesFile()
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        return SourcesFile()
    return sources if document.get("format") == _FORMAT else SourcesFile()
