"""Stores of format 1, presented as today's: the manifest as fields, and the shards' columns under today's names.

Each kind had a manifest and columns of its own, and only kept fields were described. Nothing is rewritten, so such a
store keeps its fingerprint and its shards, which saved states depend on. Its samples have no keys and no subjects.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from snugbatch.core import limits
from snugbatch.core.columns import Column, to_arrow, to_numpy, to_ragged
from snugbatch.core.digests import digest_bytes, digest_json
from snugbatch.core.files import stamp
from snugbatch.core.findings import GUESSED, LEFT_OUT, LOST, REPEATED, UNKNOWN, UNREAD
from snugbatch.core.ragged import Ragged, ranges
from snugbatch.core.types import Array
from snugbatch.inputs.files import stored_path
from snugbatch.storage.manifest import (
    FieldEntry,
    FileEntry,
    Manifest,
    ShardEntry,
    checked_entry,
)
from snugbatch.storage.shards import Shard
from snugbatch.storage.sources import LINKS
from snugbatch.storage.store import Store
from snugbatch.storage.tables import Table

Described = tuple[FieldEntry, Callable[[], Any]]

_SIDES = ("source", "target")
_CHAT_OPTIONS = ("tokenizer", "eos", "dtype", "allow_special", "template_options", "date", "tool_template")
USUAL_READING = {"document": "line", "group": 1, "dialect": "plain", "strip_number": False, "features": False}
USUAL_READING |= {"labels": True, **dict.fromkeys(["encoding", "field", "folders", "fields", "header", "quotes"])}
_SCALE_OPTIONS = ("height", "min_width", "max_width", "multiple_of")
_QUICK_CHECKSUM_BYTES = 4096

#: By kind, the stored name of each of today's columns.
_RENAMED = {
    "tokens": {f"tokens.{name}": name for name in ("tokens", "loss", "targets", "images")}
    | {f"tokens.{part}": f"images.{part}" for part in ("count", "files", "call")},
    "preferences": {f"input_ids.{name}": name for name in ("longer", "prompt", "shared")}
    | {
        f"input_ids.{side}.{part}": f"{side}.{part}"
        for side in ("chosen", "rejected")
        for part in ("tokens", "loss", "targets")
    },
    "pairs": {f"{side}.tokens": side for side in _SIDES}
    | {f"{side}.text": f"{side}_text" for side in _SIDES}
    | {"feature_key.value": "feature_key"},
    "lines": {"images.width": "image_width", "images.height": "image_height", "images.scaled_width": "width"}
    | {"images.file": "file", "images.pixels": "pixels", "path.value": "path"}
    | {"labels.text": "label", "labels.tokens": "label_ids"},
    "images": {f"pixel_values.{name}": name for name in ("path", "file", "width", "height", "file_bytes", "checksum")}
    | {"captions.value": "caption"},
}


@dataclass(frozen=True)
class Format1Manifest(Manifest):
    version: ClassVar[int] = 1

    #: As it is stored.
    document: dict[str, Any] = field(default_factory=dict)
    #: With those of the table "features", which pairs refer to.
    stored_shards: list[ShardEntry] = field(default_factory=list)

    @classmethod
    def parse(cls, document: dict[str, Any]) -> Self:
        untabled = ({name: value for name, value in shard.items() if name != "table"} for shard in document["shards"])
        return cls._of(document, [checked_entry(ShardEntry, shard | {"order": 0}) for shard in untabled])

    @classmethod
    def of_token_file(cls, digest: str, info: dict[str, Any], shards: list[ShardEntry]) -> Self:
        """Token files in place have the fingerprint of such a manifest."""
        listed = [
            {"file": "", "bytes": shard.bytes, "table": "samples", "rows": shard.rows, "line_offset": shard.line_offset}
            for shard in shards
        ]
        document = {"kind": "tokens", "options": {}, "inputs": {"ids": digest}, "info": info}
        return cls._of(document | {"errors": 0, "warnings": 0, "assets": {}, "shards": listed}, shards)

    @classmethod
    def _of(cls, document: dict[str, Any], shards: list[ShardEntry]) -> Self:
        options, info = document["options"], document["info"]
        assets = {name: checked_entry(FileEntry, asset) for name, asset in document["assets"].items()}
        unknown = {"tokens": info.get("unknown_tokens"), "labels": info.get("unknown")}
        unknown |= {side: info[side]["unknown"] for side in _SIDES if document["kind"] == "pairs"}
        notes = {
            UNREAD: info.get("unused_fields", {}),
            GUESSED: info.get("guesses", {}),
            LOST: info.get("lost", {}),
            UNKNOWN: unknown,
            LEFT_OUT: {"a mask, or a photo whose multiply.txt says 0": info.get("left_out")},
            REPEATED: {"": "repeats" in assets or bool(options.get("repeats"))},
            "identical": {"": info.get("identical")},
        }
        notes |= {f"{name} made from": own.get("sources", {}) for name, own in info.get("fields", {}).items()}
        notes = {topic: {name: number for name, number in counts.items() if number} for topic, counts in notes.items()}
        samples = [shard for shard, own in zip(shards, document["shards"], strict=True) if own["table"] == "samples"]
        options = {name: value for name, value in options.items() if name != "stored_fields"}
        counts = int(document["errors"]), int(document["warnings"])
        return cls(str(document["kind"]), options, [], notes, *counts, assets, samples, document, shards)

    @cached_property
    def fingerprint(self) -> str:
        return str(self.document["info"].get("data_fingerprint", self.checksum))

    @property
    def all_shards(self) -> list[ShardEntry]:
        return self.stored_shards

    def fields_in(self, store: Store) -> list[Described]:
        describe = {"tokens": _tokens, "preferences": _preferences, "pairs": _pairs, "lines": _lines, "images": _images}
        own = describe[self.kind](store, self.options, self.document["info"]) if self.kind in describe else ()
        return [*own, *_kept(store, self.document)]

    def shards_in(self, store: Store) -> list[Shard]:
        translation = _Translation(self, store)
        return [_TranslatedShard(store.shard(entry), translation) for entry in self.shards]

    def was_read_as(self, asked: Manifest) -> bool:
        """Whether the kind and its own options are those asked for."""
        old, new = (
            USUAL_READING | {name: value for name, value in options.items() if value is not None}
            for options in (self.options, asked.options)
        )
        if self.kind == asked.kind == "lines":
            new |= _released_scale(asked.fields[0].options)["scale"]
        return self.kind == asked.kind and all(old.get(name) == new[name] for name in new.keys() - {"shard_bytes"})

    def was_built_as(self, store: Store, asked: Manifest, stamps: Mapping[str, str]) -> bool:
        """Whether a build with those options, on inputs with these stamps, is the call that made the store."""
        if not self.was_read_as(asked) or _named(store.fields) != _named(asked.fields):
            return False
        pairs = zip(store.fields, asked.fields, strict=True)
        if not all(own.options.items() <= _released_scale(other.options).items() for own, other in pairs):
            return False
        listed = {name: own for name, own in store.sources.stamps.items() if name != LINKS}
        in_order = self.kind == "images" or [name for name in listed if name in stamps] == list(stamps)
        return in_order and listed == {**stamps, **self._own_stamps(store)}

    def _own_stamps(self, store: Store) -> dict[str, str]:
        """The present state of what only this format stamped: InternLM's metas, and an annotation file's images."""
        stamps = {name: stamp(path) for name, path in store.sources.paths.items() if name.endswith(".meta")}
        if (name := f"the images of {self.document['info'].get('source')}") in store.sources.stamps:
            root, table = Path(store.sources.root or ""), store.table
            paths = (stored_path(root, table.text("path.value", row)) for row in range(len(table)))
            stamps[name] = digest_bytes(*(f"{stamp(path)}\n".encode() for path in paths))
        return stamps

    def _hashes(self) -> dict[str, str]:
        return {"fingerprint": self.checksum}

    def _content(self) -> dict[str, Any]:
        return self.document


def _released_scale(options: dict[str, Any]) -> dict[str, Any]:
    """An image's options as the same call gave them then: lines with no `max_width` were squeezed to 512."""
    scale = options.get("scale")
    is_unlimited = isinstance(scale, dict) and scale.get("max_width") == limits.MAX_LINE_WIDTH
    return options | {"scale": options["scale"] | {"max_width": 512}} if is_unlimited else options


def _named(fields: Iterable[FieldEntry]) -> list[tuple[str, str, str]]:
    return [(own.name, own.type, own.key if own.kept else "") for own in fields]


def _own(name: str, type_name: str, options: dict[str, Any], info: dict[str, Any], asset: Any = None) -> Described:
    return FieldEntry(name, f"snugbatch.{type_name}", name, False, options, info), asset or (lambda: None)


def _ids_info(info: Mapping[str, Any]) -> dict[str, Any]:
    closing = [] if info["eos_id"] is None else [info["eos_id"]]
    known = {name: info[name] for name in ("eos_id", "pad_id", "max_id", "masked")}
    return {"encoder": info["tokenizer"], "closing": closing, **known}


def _tokens(store: Store, options: Mapping[str, Any], info: Mapping[str, Any]) -> Iterator[Described]:
    own = {name: options.get(name) for name in _CHAT_OPTIONS}
    if "processor" not in options:
        yield _own("tokens", "Text", own, _ids_info(info), partial(store.asset, "tokenizer"))
        return
    own |= {name: options[name] for name in ("processor", "quick")}
    checked = {"checksum_bytes": _QUICK_CHECKSUM_BYTES} if options["quick"] else {}

    def asset() -> Any:
        return {**store.asset("tokenizer"), "processor": store.asset("processor")}

    yield _own("tokens", "IllustratedText", own, _ids_info(info) | checked, asset)


def _preferences(store: Store, options: Mapping[str, Any], info: Mapping[str, Any]) -> Iterator[Described]:
    own = {name: options.get(name) for name in _CHAT_OPTIONS}
    yield _own("input_ids", "Preference", own, _ids_info(info) | {"closing": []}, partial(store.asset, "tokenizer"))


def _side(name: str, kept: Mapping[str, Any], is_learnt: bool, options: dict[str, Any]) -> Described:
    """A text whose asset had an encoder, a vocabulary or both, and the ids around each text."""
    encoder = kept["encoder"]
    if kept["vocabulary"]:
        encoder = ["words", json.dumps({"tokens": kept["vocabulary"], "codes": encoder and encoder[1]})]
    prefix, suffix, pad = kept["special_ids"]
    return _text(name, encoder, prefix, suffix, pad, is_learnt, options)


def _text(
    name: str, encoder: list[str], prefix: list[int], suffix: list[int], pad: int, is_learnt: bool, options: Any
) -> Described:
    given = {"encoder": None} if is_learnt else {"encoder": digest_json(encoder), "framing": [prefix, suffix]}
    info = {"encoder": digest_json(encoder), "prefix": prefix, "closing": suffix, "pad_id": pad, "runner": encoder[0]}
    return _own(name, "Text", options | given, info, lambda: {"runner": encoder[0], "definition": encoder[1]})


def _pairs(store: Store, options: Mapping[str, Any], info: Mapping[str, Any]) -> Iterator[Described]:
    is_sltunet = options["dialect"] == "sltunet"
    for side in _SIDES:
        is_learnt = not (options[f"{side}_tokenizer"] or options[f"{side}_vocab"])
        own = {"segmented": is_sltunet, "prefix": options.get(f"{side}_prefix", ""), "keeps_text": True}
        yield _side(side, store.asset(side), is_learnt, own)
    if features := info["features"]:
        own = {"sized": True, "types": [features["dtype"]], "variants": True, "width": features["width"]}
        yield _own("features", "Array", {"dtype": options["feature_dtype"], "axis": 0}, own)
    if features or is_sltunet:
        yield _own("feature_key", "String", {}, {})


def _lines(store: Store, options: Mapping[str, Any], info: Mapping[str, Any]) -> Iterator[Described]:
    yield _own("images", "Image", {"scale": {name: options[name] for name in _SCALE_OPTIONS}}, {})
    own = {"normalize": options["normalize"], "keeps_text": True}
    if "tokenizer" in options:
        yield _side("labels", store.asset("tokenizer"), False, own)
    else:
        yield _text("labels", ["characters", info["alphabet"]], [1], [2], 0, options["alphabet"] is None, own)
    yield _own("path", "String", {}, {})


def _images(store: Store, options: Mapping[str, Any], info: Mapping[str, Any]) -> Iterator[Described]:
    checked = {"checksum_bytes": _QUICK_CHECKSUM_BYTES} if options["quick"] else {}
    yield _own("pixel_values", "Image", {"quick": options["quick"]}, checked)
    yield _own("captions", "String", {}, {})


def _kept(store: Store, document: Mapping[str, Any]) -> Iterator[Described]:
    def encoder(digest: str | None) -> Any:
        return digest and store.asset("tokenizers")[digest]

    for saved in document["options"].get("stored_fields", ()):
        info = dict(document["info"].get("fields", {}).get(saved["name"], {}))
        info.pop("sources", None)
        if saved["type"] == "snugbatch.Text":
            info |= {"encoder": info["tokenizer"], "pad_id": saved["options"]["pad"]}
        entry = FieldEntry(saved["name"], saved["type"], saved["key"], True, saved["options"], info)
        yield entry, partial(encoder, info.get("encoder"))


class _Translation:
    """How one store's shards give today's columns: under another name, or worked out from others."""

    def __init__(self, manifest: Format1Manifest, store: Store) -> None:
        self._manifest, self._store, self._info = manifest, store, manifest.document["info"]
        self.renamed = _RENAMED.get(manifest.kind, {})
        self.derived: dict[str, Callable[[Shard], Any]] = {}
        if "repeats" in manifest.assets:
            self.derived["repeats"] = self._repeats
        if manifest.kind == "lines" and "tokenizer" not in manifest.options:
            self.derived["labels.tokens"] = self._label_ids
        if self._info.get("features"):
            for part in ("size", "group", "form", "variants", "sizes", "content"):
                self.derived[f"features.{part}"] = partial(self._features, part)

    def info(self, shard: Shard) -> dict[str, Any]:
        """With the inputs of its rows, which most kinds left unsaid."""
        if "sources" in shard.info:
            return shard.info
        if self._manifest.kind == "pairs":
            return {**shard.info, "sources": [[self._info["source"]["file"], len(shard)]]}
        paths = shard.column("path").to_pylist()
        if self._manifest.kind == "images":
            return {**shard.info, "sources": [[path, 1] for path in paths]}
        source, lines = self._info["source"], shard.numbers("line")
        names = (source if line else f"{source} ({path})" for path, line in zip(paths, lines, strict=True))
        return {**shard.info, "sources": [[name, 1] for name in names]}

    def _repeats(self, shard: Shard) -> Array:
        folders, lengths = shard.runs("folders")
        return np.repeat([float(self._repeats_by_folder.get(folder, 1)) for folder in folders], lengths)

    @cached_property
    def _repeats_by_folder(self) -> Any:
        return self._store.asset("repeats")

    def _label_ids(self, shard: Shard) -> Ragged:
        ids = {character: number for number, character in enumerate(self._info["alphabet"], 4)}
        labels = (label.tobytes().decode() for label in shard.lists("label"))
        return Ragged.from_rows(([1, *map(ids.__getitem__, label), 2] for label in labels), np.uint32)

    def _features(self, part: str, shard: Shard) -> Any:
        """A pair named the first of its key's rows in the features' table, or -1. Each row was one variant."""
        firsts = np.where(shard.numbers("feature_row") < 0, len(self._forms), shard.numbers("feature_row"))
        frames, variants, counts = self._form_facts
        rows = Ragged.from_lengths(ranges(firsts, counts[firsts]), counts[firsts])
        dtype, width = np.dtype(self._info["features"]["dtype"]), self._info["features"]["width"]
        if part == "form":
            return [f"{dtype.str} {frames[own].sum()} {width}" for own in rows]
        if part == "content":
            return _Features(self._forms, firsts, counts)
        if part in ("size", "group"):
            return frames[firsts] if part == "size" else np.zeros(len(shard), np.uint32)
        return Ragged((frames if part == "sizes" else variants + 1)[rows.values].astype(np.uint32), rows.offsets)

    @cached_property
    def _forms(self) -> Table:
        samples = set(self._manifest.shards)
        return Table([self._store.shard(entry) for entry in self._manifest.all_shards if entry not in samples])

    @cached_property
    def _form_facts(self) -> tuple[Array, Array, Array]:
        """For each row, and then for a pair without features: its frames, its variant, and its key's rows."""
        frames, variants, places = (
            self._forms.numbers(name, np.int64) for name in ("frames", "variant", "place_in_key")
        )
        counts = np.bincount(np.arange(len(places)) - places, minlength=len(places))
        return np.append(frames, 0), np.append(variants, -1), np.append(counts, 1)


@dataclass(frozen=True)
class _Features:
    """The bytes of each pair's variants, which lie in a row in one shard of the features' table."""

    forms: Table
    firsts: Array
    counts: Array

    def __getitem__(self, row: int) -> Array:
        if (first := int(self.firsts[row])) == len(self.forms):
            return np.empty(0, np.uint8)
        shard, place = self.forms.find(first)
        values = shard.lists("values")
        return values.values[values.offsets[place] : values.offsets[place + self.counts[first]]].view(np.uint8)


class _TranslatedShard(Shard):
    def __init__(self, stored: Shard, translation: _Translation) -> None:
        self.entry, self._stored, self._translation = stored.entry, stored, translation
        self._derived: dict[str, Column] = {}

    def unopened(self) -> Self:
        return type(self)(self._stored.unopened(), self._translation)

    def fetch_ahead(self) -> None:
        self._stored.fetch_ahead()

    def damaged(self, cause: object) -> Any:
        return self._stored.damaged(cause)

    @cached_property
    def info(self) -> dict[str, Any]:
        with self.reading():
            return self._translation.info(self._stored)

    def has(self, name: str) -> bool:
        return name in self._translation.derived or self._stored.has(self._stored_name(name))

    def column(self, name: str) -> pa.Array:
        return self._derive(name) if name in self._translation.derived else self._stored.column(self._stored_name(name))

    def numbers(self, name: str) -> Array:
        if name in self._translation.derived:
            return to_numpy(self._derive(name))
        return self._stored.numbers(self._stored_name(name))

    def lists(self, name: str) -> Any:
        if name not in self._translation.derived:
            return self._stored.lists(self._stored_name(name))
        return column if isinstance(column := self._derive(name), _Features) else to_ragged(column)

    def offsets(self, name: str) -> Array:
        offsets: Array = (
            self.lists(name).offsets
            if name in self._translation.derived
            else self._stored.offsets(self._stored_name(name))
        )
        return offsets

    def _stored_name(self, name: str) -> str:
        return self._translation.renamed.get(name, name)

    def _derive(self, name: str) -> Any:
        if name not in self._derived:
            with self.reading():
                column = self._translation.derived[name](self._stored)
            # Of two threads the first must win, since kernels hold its addresses.
            self._derived.setdefault(name, column if isinstance(column, _Features) else to_arrow(column))
        return self._derived[name]
