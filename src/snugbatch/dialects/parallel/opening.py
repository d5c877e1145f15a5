"""From the options of a build of pairs, as users give them, to its inputs."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from snugbatch.core.checks import one_of
from snugbatch.core.problems import DataError, quote
from snugbatch.dialects.parallel.columns import Layout
from snugbatch.dialects.parallel.feature_sources import FeatureSource, open_features
from snugbatch.dialects.parallel.one_file import OneFile, PairRecords, refuse_table_options
from snugbatch.dialects.parallel.parts import SIDES, Dialect, PairInput
from snugbatch.dialects.parallel.two_files import TwoFiles
from snugbatch.fields.sides import Side
from snugbatch.inputs.files import InputFile, find_inputs

# A worker holds its part as Python strings, which take many times this.
PART_BYTES = 4 << 20


@dataclass(frozen=True)
class Corpus:
    """A side that is None has its vocabulary learnt. `options` are for the manifest."""

    text: PairInput
    dialect: Dialect
    sides: Mapping[str, Side | None]
    features: FeatureSource | None
    options: dict[str, Any]

    @property
    def files(self) -> list[InputFile]:
        return [*dict.fromkeys(self.text.files), *(self.features.files if self.features else ())]


def open_pairs(
    source: Any,
    target: Any,
    dialect: Dialect,
    sides: Mapping[str, Side | None],
    features: Any,
    feature_dtype: Any,
    layout: Layout,
    encoding: str | None,
    *,
    media: bool,
) -> Corpus:
    """`media` says that other fields are kept, which may be images."""
    keyed = layout.keyed
    options = {
        "dialect": dialect.name,
        "strip_number": dialect.strip_number,
        "features": keyed,
        "feature_dtype": _checked_dtype(feature_dtype, features),
        "fields": layout.fields,
        "encoding": encoding,
    }
    newer = {"header": layout.header, "quotes": layout.quotes, "source_prefix": dialect.source_prefix or None}
    options |= {name: value for name, value in newer.items() if value is not None}
    for name, side in sides.items():
        options |= {f"{name}_{what}": side and side.digests[what] for what in ("tokenizer", "vocab")}
    twice = keyed or None in sides.values()
    text = _open_text(source, target, layout, encoding=encoding, twice=twice, media=media)
    return Corpus(text, dialect, sides, open_features(features) if keyed else None, options)


def _open_text(
    source: Any,
    target: Any,
    layout: Layout,
    *,
    encoding: str | None,
    twice: bool,
    media: bool,
) -> PairInput:
    """`twice`: the input will be surveyed first."""
    if layout.fields is not None and target is not None:
        raise ValueError("fields are for one file that holds both sides; leave them out, or pass target=None")
    if target is not None or not isinstance(source, str | os.PathLike):
        refuse_table_options(layout)
    given = [source] if target is None else [source, target]
    if not any(isinstance(side, str | os.PathLike) for side in given):
        if isinstance(source, list | tuple) and source and isinstance(source[0], str | os.PathLike) and target is None:
            raise TypeError(f"source must be the path of a file or an iterable of pairs, not {quote(source)}")
        records = source if target is None else _zipped(source, target)
        return PairRecords(records, layout, part_bytes=PART_BYTES, twice=twice, media=media)
    for name, path in zip(SIDES, given, strict=False):
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"{name} must be the path of a file, not {quote(path)}")
        if Path(path).expanduser().is_dir():
            raise IsADirectoryError(errno.EISDIR, f"is a folder; name the file of the {name}", os.fspath(path))
        if len(matches := find_inputs(path)) > 1:
            raise ValueError(f"{name} must be one file, but {quote(path)} matches {len(matches):,}; Mix their stores")
    files = find_inputs(given)
    if target is None:
        return OneFile(files[0], layout, encoding=encoding, part_bytes=PART_BYTES)
    return TwoFiles(files[0], files[-1], encoding=encoding, part_bytes=PART_BYTES)


def checked_fields(fields: Sequence[str | int] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    if isinstance(fields, str) or not isinstance(fields, Sequence) or len(fields) not in (2, 3):
        raise ValueError(
            f"fields must name source, target and perhaps the key, as in ('en', 'de'), not {quote(fields)}"
        )
    return tuple(map(str, fields))


def _checked_dtype(dtype: Any, features: object) -> str | None:
    if dtype is None:
        return None
    if features is None:
        raise ValueError("feature_dtype needs features")
    return one_of(
        "feature_dtype", dtype if isinstance(dtype, str) else np.dtype(dtype).name, ("float16", "float32", "float64")
    )


def _zipped(sources: Iterable[Any], targets: Iterable[Any]) -> Iterator[list[Any]]:
    ended = object()
    for number, pair in enumerate(zip_longest(sources, targets, fillvalue=ended)):
        for name, text in zip(SIDES, pair, strict=True):
            if text is ended:
                raise DataError(
                    f"the {name} ends after {number:,} texts, and the other side goes on; give each its mate"
                )
            if isinstance(text, os.PathLike) or (not number and isinstance(text, str) and os.path.isfile(text)):  # noqa: PTH113
                raise TypeError(f"{name} must be one file or an iterable of texts, but it lists the file {quote(text)}")
        yield list(pair)
