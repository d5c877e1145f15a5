"""What a Python object given as input stands for: paths, records or Arrow tables."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

import pyarrow as pa

from snugbatch.core.credentials import is_url, without_credentials
from snugbatch.core.problems import quote, warn
from snugbatch.core.types import StrPath
from snugbatch.inputs.arrow_values import Mender, record_mender, without_inner_nulls
from snugbatch.inputs.compression import SUFFIXES, plain_suffix
from snugbatch.inputs.formats import DATA_SUFFIXES, TAR_SUFFIXES
from snugbatch.inputs.records import list_keys

_STRINGS_JUDGED = 200
_ROWS_AT_A_TIME = 1000
_LONGEST_PATH = 4096
_STARTS_AS_A_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)?[/\\][^\s/*]")
_ONE_WORD = re.compile(r"[\w.-]+", re.ASCII)
_ONE_WORD_WITH_A_SLASH = re.compile(r"[\w.*-]+([/\\][\w.*-]*)+", re.ASCII)


def arrow_tables(inputs: Any) -> Iterable[Any] | None:
    """The rows as Arrow tables or record batches, if `inputs` holds them that way or can be trusted to become so."""
    if is_a(inputs, "datasets", "Dataset") and inputs.format["type"] != "custom":
        shown = None if inputs.format["output_all_columns"] else inputs.format["columns"]
        return _Batches(inputs.with_format("arrow", columns=shown))
    if is_a(inputs, "pandas", "DataFrame"):
        with suppress(ValueError, TypeError, OverflowError, pa.ArrowException):
            table = pa.Table.from_pandas(inputs, preserve_index=False, nthreads=1)
            # In dicts, Arrow would lose nulls, and make floats of one record's whole numbers for another's sake.
            return None if any("struct<" in str(kind) for kind in table.schema.types) else [table]
    if isinstance(inputs, pa.Table | pa.RecordBatch):
        return [inputs]
    return inputs if isinstance(inputs, pa.RecordBatchReader) else None


@dataclass(frozen=True)
class _Batches:
    dataset: Any

    def __iter__(self) -> Iterator[pa.Table]:
        yield from self.dataset.iter(_ROWS_AT_A_TIME)


def is_repeatable(inputs: Any) -> bool:
    """Whether it is known to give the same records each time. Any other iterable may be a view of a stream."""
    if is_a(inputs, "torch.utils.data", "IterableDataset") or isinstance(inputs, Iterator):
        return False
    return isinstance(inputs, Set) or (hasattr(inputs, "__len__") and hasattr(inputs, "__getitem__"))


def undecoded(inputs: Any) -> Any:
    """A streamed Hugging Face dataset, set to give its pictures and sound as they are stored. Else `inputs`."""
    return inputs.decode(False) if is_a(inputs, "datasets", "IterableDataset") and inputs.features else inputs


def mender_of(inputs: Any) -> Mender | None:
    """What mends the records of a streamed Hugging Face dataset, which have been through Arrow too."""
    if not is_a(inputs, "datasets", "IterableDataset"):
        return None
    return record_mender(inputs.features.arrow_schema, json_is_parsed=True) if inputs.features else without_inner_nulls


def paths_or_records(inputs: Any) -> tuple[list[StrPath], None] | tuple[None, Iterable[Any]]:
    """Strings are paths if at least half of them exist or are spelled like paths, and otherwise texts."""
    if isinstance(inputs, str | os.PathLike):
        return [inputs], None
    is_table = is_a(inputs, "pandas", "DataFrame") or is_a(inputs, "datasets", "Dataset")
    if is_table or isinstance(inputs, pa.Table | pa.RecordBatch | pa.RecordBatchReader):
        return None, inputs
    items = items_of(inputs)
    first = list(islice(items, 1))
    if is_text := bool(first) and isinstance(first[0], str | os.PathLike):
        first += islice(items, _STRINGS_JUDGED - 1)
    if not (is_text and _are_paths(first)):
        return None, inputs if is_repeatable(inputs) else chain(first, items)
    paths = [*first, *items]
    # What `glob` and `iterdir` give comes in the file system's order, which differs from machine to machine.
    return sorted(paths, key=str) if isinstance(inputs, Iterator) else paths, None


def items_of(inputs: Any) -> Iterator[Any]:
    if isinstance(inputs, Mapping):
        raise TypeError(
            f"inputs is a mapping with the keys {list_keys(inputs)}; give one split or column of it, as in"
            " inputs['train'], or a list of records"
        )
    if is_a(inputs, "pandas", "DataFrame"):
        rows = inputs.astype(object).where(inputs.notna(), None).itertuples(index=False, name=None)
        return (dict(zip(inputs.columns, row, strict=True)) for row in rows)
    if is_a(inputs, "polars", "DataFrame"):
        inputs = inputs.iter_rows(named=True)
    if isinstance(inputs, Set):
        return iter(sorted(inputs, key=str))
    if isinstance(inputs, pa.Array | pa.ChunkedArray):
        return (value.as_py() for value in inputs)
    if isinstance(inputs, bytes | bytearray) or not (hasattr(inputs, "__iter__") or hasattr(inputs, "__getitem__")):
        raise TypeError(f"inputs must be a path, a list of paths or an iterable of records, not {quote(inputs)}")
    if not hasattr(inputs, "__iter__") and hasattr(inputs, "__len__"):  # PyTorch's datasets need not raise IndexError.
        return map(inputs.__getitem__, range(len(inputs)))
    items: Iterator[Any] = iter(inputs)
    return items


def is_a(value: Any, module: str, class_name: str) -> bool:
    """Without importing the module: if nobody has, the value cannot be one of its classes."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _are_paths(items: list[Any]) -> bool:
    if any(isinstance(item, os.PathLike) for item in items):
        return True
    strings = [item for item in items if isinstance(item, str)]
    like_paths = [text for text in strings if _is_like_a_path(text)]
    if 2 * len(like_paths) >= len(items):
        return True
    doubtful = [text for text in like_paths if os.path.isfile(text)]
    if doubtful or (len(items) < _STRINGS_JUDGED and all(_ONE_WORD.fullmatch(text) for text in strings)):
        warn(
            f"{quote((doubtful or strings)[0])} is taken as a text, not as a path; to leave no doubt, give paths as"
            " pathlib.Path objects and texts as {'text': ...} records"
        )
    return False


def _is_like_a_path(text: str) -> bool:
    if len(text) > _LONGEST_PATH or "\n" in text or "\0" in text or not text.strip("/"):
        return False
    if is_url(text) and " " not in text:  # The address of a web page is a text, and must not be fetched.
        shown = without_credentials(text)
        return not text.startswith("http") or "*" in shown or plain_suffix(shown) in DATA_SUFFIXES | TAR_SUFFIXES
    folder = text.rpartition("/")[0]
    if os.path.lexists(text) or (folder.strip("/") and os.path.lexists(folder)):
        return True
    has_data_suffix = PurePath(text).suffix.lower() in DATA_SUFFIXES | TAR_SUFFIXES | SUFFIXES
    return has_data_suffix or bool(_STARTS_AS_A_PATH.match(text) or _ONE_WORD_WITH_A_SLASH.fullmatch(text))
