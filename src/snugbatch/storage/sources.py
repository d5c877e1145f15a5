"""`sources.json`: where the inputs were and how they looked, to tell at a glance that nothing has changed.

A store opens without it, and a build without it compares content instead.
"""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

SOURCES = "sources.json"
#: Stands, among the inputs' stamps, for all the other files that their records name.
LINKS = "<linked files>"
_FORMAT = "snugbatch sources"


@dataclass(frozen=True)
class SourcesFile:
    #: The checksum of the manifest that this describes.
    fingerprint: str = ""
    #: The folder that stored paths start at.
    root: str | None = None
    #: These two are by the inputs' names.
    paths: Mapping[str, str] = field(default_factory=dict)
    stamps: Mapping[str, str] = field(default_factory=dict)
    #: The hash of the options of the build that gave these samples.
    recipe: str = ""
    #: By checksum. This file is replaced just before the manifest, so after a crash it must serve the earlier store.
    earlier_roots: Mapping[str, str] = field(default_factory=dict)

    def succeeding(self, earlier: "SourcesFile", checksum: str) -> "SourcesFile":
        root = earlier.seen_from(checksum).root
        is_needed = root is not None and root != self.root and checksum != self.fingerprint
        return replace(self, earlier_roots={checksum: str(root)}) if is_needed else self

    def seen_from(self, checksum: str) -> "SourcesFile":
        return replace(self, root=self.earlier_roots.get(checksum, self.root))

    def to_bytes(self) -> bytes:
        return json.dumps({"format": _FORMAT, **vars(self)}).encode() + b"\n"


def read_sources(folder: Path) -> SourcesFile:
    """Empty if the file is missing or damaged."""
    try:
        document = json.loads((folder / SOURCES).read_bytes())
        known = {each.name for each in dataclasses.fields(SourcesFile)}
        sources = SourcesFile(**{key: value for key, value in document.items() if key in known})
        texts = [sources.fingerprint, "" if sources.root is None else sources.root]
        texts += [*sources.paths.values(), *sources.stamps.values(), *sources.earlier_roots.values()]
        if b"\0" in os.fsencode("".join(texts)):  # No path has one. Whatever is not text fails on the way.
            return SourcesFile()
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        return SourcesFile()
    return sources if document.get("format") == _FORMAT else SourcesFile()
