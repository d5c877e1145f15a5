"""Writing tokens out for other tools."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from snugbatch.core.problems import DataError, count, quote, warn
from snugbatch.core.types import Array
from snugbatch.datasets.exporting import refuse_existing, write_json_lines
from snugbatch.datasets.tokens import internlm
from snugbatch.datasets.tokens.columns import TokenColumns
from snugbatch.fields.marks import IGNORED, unmarked

_ROWS_AT_A_TIME = 256


def export_jsonl(columns: TokenColumns, rows: Array, out: Path, *, overwrite: bool) -> None:
    """`tokens`, or `input_ids` with `labels` for a sample in which some token carries no loss."""

    def record(values: Array) -> dict[str, list[int]]:
        if values.min(initial=0) >= 0:
            return {"tokens": values.tolist()}
        return {"input_ids": unmarked(values).tolist(), "labels": np.where(values < 0, IGNORED, values).tolist()}

    write_json_lines(out, map(record, _samples(columns, rows)), overwrite=overwrite)


def export_internlm(columns: TokenColumns, rows: Array, out: Path, *, overwrite: bool) -> None:
    """A `.bin` with its meta in each subfolder that the inputs were in."""
    names, first_rows = columns.sources
    paths = {name: out / _bin_name(name) for name in names}
    numbers = {path: number for number, path in enumerate(dict.fromkeys(paths.values()))}
    for path in numbers:
        refuse_existing(path, overwrite=overwrite)
    destinations = np.array([numbers[paths[name]] for name in names])[first_rows.searchsorted(rows, "right") - 1]
    order = np.argsort(destinations, kind="stable")
    bounds = destinations[order].searchsorted(np.arange(len(numbers) + 1))
    unmarkable = 0

    def signed(values: Array) -> list[int]:
        nonlocal unmarkable
        unmarkable += int(np.count_nonzero(values[1:] == ~0))
        tokens: list[int] = (values + (values < 0)).tolist()
        return tokens

    for path, number in numbers.items():
        chosen = rows[order[bounds[number] : bounds[number + 1]]]
        internlm.write_pair(path, map(signed, _samples(columns, chosen)), overwrite=overwrite)
    if unmarkable:
        warn(
            f"{count(unmarkable, 'token')} with id 0 carry no loss, which InternLM's minus sign cannot say, so they"
            " will be trained on; the jsonl format keeps the difference"
        )


def _samples(columns: TokenColumns, rows: Array) -> Iterator[Array]:
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        yield from columns.whole(rows[start : start + _ROWS_AT_A_TIME])


def _bin_name(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise DataError(f"the store names the input {quote(name)}, which would lie outside the export's folder")
    return path if path.suffix.lower() == ".bin" else path.parent / "train.bin"
