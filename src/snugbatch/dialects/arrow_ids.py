"""Token ids from Arrow columns, with no Python object made. Like the scanner, it gives up on anything unusual."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from snugbatch.core.ragged import Ragged
from snugbatch.dialects.token_records import BESIDE_IDS, ID_FIELDS
from snugbatch.fields.marks import IGNORED, marked
from snugbatch.inputs.names import find_field


def id_keys(keys: Sequence[str], field: str | None) -> list[str]:
    """Those of a record's keys that its ids and their loss come from."""
    wanted = _wanted(keys, field)
    return [key for name in (wanted, *BESIDE_IDS * (wanted in ID_FIELDS)) if (key := find_field(keys, name))]


def _wanted(keys: Sequence[str], field: str | None) -> str:
    return field or ("tokens" if find_field(keys, "tokens") else "input_ids")


def ids_of_table(table: pa.Table, field: str | None) -> Ragged | None:
    """Marked ids for every row, or `None` if the rows must be read one by one."""
    wanted = _wanted(table.column_names, field)
    ids = _lists(table, wanted)
    if ids is None or not ids.lengths.all() or ids.values.min(initial=0) == np.iinfo(np.int64).min:
        return None
    trained = ids.values >= 0
    tokens = np.abs(ids.values)
    for name in BESIDE_IDS if wanted in ID_FIELDS else ():
        if find_field(table.column_names, name) is None:
            continue
        beside = _lists(table, name)
        if beside is None or not np.array_equal(beside.offsets, ids.offsets):
            return None
        yes, no = {"labels": (tokens, IGNORED), "attention_mask": (1, 1)}.get(name, (1, 0))
        if not ((beside.values == yes) | (beside.values == no)).all():
            return None
        trained &= beside.values == yes
    return Ragged(tokens if trained.all() else marked(tokens, trained), ids.offsets)


def _lists(table: pa.Table, wanted: str) -> Ragged | None:
    name = find_field(table.column_names, wanted)
    if name is None or table.column_names.count(name) > 1:
        return None
    column = table.column(name)
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    if not (is_list or pa.types.is_fixed_size_list(column.type)) or column.null_count:
        return None
    if not pa.types.is_integer(column.type.value_type) or column.type.value_type == pa.uint64():
        return None
    values = [chunk.flatten() for chunk in column.chunks]
    if any(chunk.null_count for chunk in values):
        return None
    nothing = np.empty(0, np.int64)
    lengths = np.concatenate([nothing, *(chunk.value_lengths().to_numpy() for chunk in column.chunks)])
    return Ragged.from_lengths(np.concatenate([nothing, *(chunk.to_numpy() for chunk in values)]), lengths)
