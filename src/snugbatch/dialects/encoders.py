"""Records for encoders: two texts, or words with their tags, and labels that must be among known classes."""

from collections.abc import Mapping, Sequence
from typing import Any

from snugbatch.core.problems import BadRecordError, quote
from snugbatch.fields.classes import unknown_class
from snugbatch.fields.value import CLASS_NAME
from snugbatch.inputs.blocks import Block, Values, as_objects
from snugbatch.inputs.records import list_keys


def read_together(keys: Sequence[str], block: Block) -> dict[str, Values]:
    """Give "tokens": each record's values under these keys, as a tuple."""
    values: list[Any] = list(zip(*(as_objects(block.column(key)) for key in keys), strict=True))
    for row, own in enumerate(values):
        if missing := [key for key, value in zip(keys, own, strict=True) if value is None]:
            found = list_keys(block.keys_of(row))
            values[row] = BadRecordError(f"the field {quote(missing[0])} is missing; the fields found are {found}")
    return {"tokens": values}


def refuse_unknown_labels(classes: Mapping[str, list[str]], block: Block, encoded: Mapping[str, Any]) -> None:
    """A kept field that is not named as a label may be none, so it is judged only if `labels` chooses it."""
    for name in (name for name in classes if classes[name] and CLASS_NAME.search(name)):
        known, labels = set(classes[name]), encoded[name].get("value", encoded[name].get("number"))
        for row, label in enumerate(labels.tolist()):
            if str(label) not in known and block.sound[row]:
                block.reject(row, unknown_class(name, label, classes[name]))
