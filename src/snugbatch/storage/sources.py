"""`sources.json`: where the inputs were and how they looked, to tell at a glance that nothing has changed.

A store opens without it, and a build without it compares content instead.
"""

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from snugbatch.core.files import stamp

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
    #: The hash of the last call that gave this store by a model's name, with the stamps of all that it named.
    call: str = ""
    #: By checksum. This file is replaced just before the manifest, so after a crash it must serve the earlier store.
    earlier_roots: Mapping[str, str] = field(default_factory=dict)
    #: The folder that holds both the store and its inputs, and its relative path from the store.
    home: str = ""
    way_home: str = ""

    def kept_in(self, folder: Path) -> "SourcesFile":
        """Note the folder that holds both the store and its inputs."""
        if (start := self.root or next(iter(self.paths.values()), None)) is None:
            return self
        home = os.path.commonpath([os.path.abspath(folder), os.path.abspath(start)])  # noqa: PTH100
        return replace(self, home=home, way_home=os.path.relpath(home, folder))

    def found_in(self, folder: Path) -> "SourcesFile":
        """With the paths that the inputs have now, if they have moved together with the store."""
        home = os.path.abspath(folder / self.way_home)  # noqa: PTH100
        if self.home in ("", home):
            return self

        def moved(path: str) -> str:
            return str(Path(home, Path(path).relative_to(self.home))) if Path(path).is_relative_to(self.home) else path

        # A renamed folder leaves its files' stamps as they were. A copy does not, and serves once the original is gone.
        name, first = next(iter(self.paths.items()), ("", ""))
        is_renamed = moved(first) != first and stamp(moved(first)) == self.stamps.get(name)
        start = self.root or first
        if not is_renamed and (os.path.exists(start) or not os.path.exists(moved(start))):  # noqa: PTH110
            return self
        paths, roots = ({key: moved(path) for key, path in own.items()} for own in (self.paths, self.earlier_roots))
        return replace(self, root=self.root and moved(self.root), paths=paths, earlier_roots=roots, home=home)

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
        texts = [sources.fingerprint, sources.home, sources.way_home, "" if sources.root is None else sources.root]
        texts += [*sources.paths.values(), *sources.stamps.values(), *sources.earlier_roots.values()]
        if b"\0" in os.fsencode("".join(texts)):  # No path has one. Whatever is not text fails on the way.
            return SourcesFile()
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        return SourcesFile()
    return sources.found_in(folder) if document.get("format") == _FORMAT else SourcesFile()
