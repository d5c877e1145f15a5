"""The option `like`: a store gives back the options that make another one with the same ids, sizes and fields."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from snugbatch.core.problems import quote
from snugbatch.fields.base import OWN_TYPE, Field
from snugbatch.fields.registry import class_of
from snugbatch.storage.format1 import USUAL_READING
from snugbatch.storage.manifest import FORMAT_VERSION
from snugbatch.storage.store import Store, StoredField
from snugbatch.tokenizing.stored import stored_tokenizer

#: These describe one input, or are stored only as a hash.
_NOT_LENT = ("encoding", "shard_bytes", "features", "convert")


def with_lent_options(store: Store, kind: str, given: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Add to the `given` options of a build those of the `known` ones that the store was built with."""
    manifest = store.manifest
    if manifest.kind != kind:
        raise ValueError(f"like needs a store of {kind}, but {store.path} holds {manifest.kind}")
    if "convert" in manifest.options and "convert" not in given:
        raise ValueError(f"{store.path} cannot keep the function that converted its records; pass convert= again")
    reading = manifest.options if manifest.version == FORMAT_VERSION else USUAL_READING
    lent = {name: manifest.options[name] for name in reading if name in manifest.options and name not in _NOT_LENT}
    own = [field for field in store.fields if not field.kept]
    for field in own:
        for name, value in _arguments(field).items():
            prefixed = f"{field.name.removesuffix('s')}_{name}"  # As in source_tokenizer and feature_dtype.
            lent[prefixed if prefixed in known else name] = value
    if (kept := "keep" if own else "fields") not in given:
        lent[kept] = {field.name: _remade(field) for field in store.fields if field.kept}
    return {name: value for name, value in lent.items() if name in known} | dict(given)


def refuse_other_ids(store: Store, fields: Mapping[str, Field]) -> None:
    """Raise if a field has another tokenizer than the store's of that name, for want of it or because one was given."""
    for old in store.fields:
        new = fields[old.name].bound_to(old.name).stored_options() if old.name in fields else {}
        hashes = {name: old.options[name] for name in ("tokenizer", "processor") if old.options.get(name)}
        hashes = hashes or {"encoder": old.info.get("encoder")}
        if new and any(new.get(name) != own for name, own in hashes.items()):
            raise ValueError(
                f"{quote(old.name)} would get other ids than in {store.path}; beside like, give only the tokenizer,"
                " processor or chat template that built it. That is needed if it is of format 1, or if its tokenizer"
                " has no tokenizer.json"
            )


def _arguments(field: StoredField) -> dict[str, Any]:
    """A field's options, with what its hashes stand for in their place."""
    options = dict(field.options)
    if not field.type.startswith(OWN_TYPE):
        return options
    if scale := options.get("scale"):
        from snugbatch.fields.line_reader import LineScale

        options |= {**scale, "scale": LineScale(**scale)}
    if "encoder" in field.info:
        eos = False if options.get("eos") is None and options.get("default_eos") is None else options["eos"]
        options |= {"tokenizer": stored_tokenizer(field.asset(), field.info), "eos": eos}
    if "processor" in options:
        from snugbatch.vision.processors import StoredProcessor, stored_family

        options["processor"] = StoredProcessor(options.pop("tokenizer"), stored_family(field.asset()["processor"]))
    return options


def _remade(field: StoredField) -> Field:
    if (cls := class_of(field)) is None:
        raise ValueError(f"{field.store.path} has a field of the class {field.type}; import it before using like")
    arguments = _arguments(field)
    if field.type.startswith(OWN_TYPE):  # Ours store more than they take.
        arguments = {name: value for name, value in arguments.items() if name in inspect.signature(cls).parameters}
    return cls(key=field.key, **arguments)
