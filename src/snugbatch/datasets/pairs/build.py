"""From parallel text and features to a store, in three steps.

1. If a vocabulary is to be learnt or there are features, the text is surveyed for its tokens and its feature keys.
2. The features in use are checked and copied.
3. The text becomes ids, and each pair is linked to its features.
"""

import errno
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from snugbatch.building.build import Build
from snugbatch.building.jobs import Finished
from snugbatch.core.digests import digest_json
from snugbatch.core.problems import Problems, count, quote
from snugbatch.core.types import StrPath
from snugbatch.datasets.pairs.feature_copying import copy_features
from snugbatch.datasets.pairs.feature_sources import FeatureSource
from snugbatch.datasets.pairs.jobs import TextJob, survey_part
from snugbatch.datasets.pairs.one_file import OneFile
from snugbatch.datasets.pairs.records import SIDES, Dialect, PairInput
from snugbatch.datasets.pairs.sides import Side
from snugbatch.datasets.pairs.two_files import TwoFiles
from snugbatch.datasets.pairs.vocabulary import Vocabulary
from snugbatch.engines.progress import Progress
from snugbatch.engines.tasks import run_tasks
from snugbatch.inputs.files import InputFile, find_inputs

# A worker holds its part as Python strings, which take many times this.
PART_BYTES = 4 << 20


@dataclass(frozen=True, kw_only=True)
class Request:
    """The checked options of a build. A side that is None has its vocabulary learnt."""

    dialect: Dialect
    sides: Mapping[str, Side | None]
    features: FeatureSource | None
    feature_dtype: str | None
    fields: tuple[str, ...] | None
    encoding: str | None

    def as_options(self) -> dict[str, Any]:
        options = {
            "dialect": self.dialect.name,
            "strip_number": self.dialect.strip_number,
            "features": self.features is not None,
            "feature_dtype": self.feature_dtype,
            "fields": self.fields,
            "encoding": self.encoding,
        }
        for name, side in self.sides.items():
            options[f"{name}_tokenizer"] = side and side.digests["tokenizer"]
            options[f"{name}_vocab"] = side and side.digests["vocab"]
        return options


@dataclass
class _Findings:
    token_counts: dict[str, Counter[str]]
    #: For each part, the feature keys that it uses; and if they are positions, that of its first pair.
    keys: list[list[str]] = field(default_factory=list)
    first_positions: list[int] = field(default_factory=list)


def build_pairs(source: StrPath, target: StrPath | None, out: StrPath, request: Request, **common: Any) -> Build:
    """`common` is what every kind's build takes: `skip_bad`, `overwrite`, `jobs` and `engine`."""
    text = _open_text(source, target, request)
    files = [*dict.fromkeys(text.files), *(request.features.files if request.features else ())]
    with Build(out, "pairs", request.as_options(), files, **common) as build:
        if not build.up_to_date:
            _fill(build, text, request, _survey(text, request, engine=common["engine"], jobs=common["jobs"]))
    return build


def _fill(build: Build, text: PairInput, request: Request, found: _Findings) -> None:
    sides = {
        name: side or Side(None, Vocabulary.from_counts(found.token_counts[name]))
        for name, side in request.sides.items()
    }
    jobs, catalog = (TextJob(part, request.dialect) for part in text.parts()), None
    if request.features is not None:
        keys = dict.fromkeys(chain.from_iterable(found.keys))
        catalog = copy_features(build, request.features, keys, request.feature_dtype)
        linked = zip(jobs, map(catalog.only, found.keys), found.first_positions, strict=True)
        jobs = (replace(job, catalog=own, first_position=first) for job, own, first in linked)
    digests = {name: digest_json(side.digests) for name, side in sides.items()}
    finished = build.run(jobs, sides, depends_on=digests, total_bytes=text.size)
    if text.doubt:
        build.problems.append(text.doubt)
    if text.fatal:
        build.refuse(text.fatal, "any pair may be mismatched, so skipping bad ones would not help")
    info = {
        name: {
            "file": file.name,
            "digest": digests[name],
            "vocab_size": sides[name].vocab_size,
            "has_merges": sides[name].has_merges,
            "tokens": sum(result.info["tokens"][name] for result in finished),
            "unknown": _count_unknown(name, file, finished, build.problems),
        }
        for name, file in zip(SIDES, text.files, strict=True)
    }
    build.publish(
        info={**info, "features": catalog and {"width": catalog.width, "dtype": catalog.dtype}},
        assets={name: side.as_json() for name, side in sides.items()},
    )


def _open_text(source: StrPath, target: StrPath | None, request: Request) -> PairInput:
    given = [source] if target is None else [source, target]
    for name, path in zip(SIDES, given, strict=False):
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"{name} must be the path of a file, not {quote(path)}")
        if Path(path).expanduser().is_dir():
            raise IsADirectoryError(errno.EISDIR, f"is a folder; name the file of the {name}", os.fspath(path))
        if len(matches := find_inputs(path)) > 1:
            raise ValueError(f"{name} must be one file, but {quote(path)} matches {len(matches):,}; Mix their stores")
    files = find_inputs(given)
    if target is None:
        keyed = request.features is not None
        return OneFile(files[0], request.fields, keyed=keyed, encoding=request.encoding, part_bytes=PART_BYTES)
    if request.fields is not None:
        raise ValueError("fields are for one file that holds both sides; leave them out, or pass target=None")
    return TwoFiles(files[0], files[-1], encoding=request.encoding, part_bytes=PART_BYTES)


def _survey(text: PairInput, request: Request, *, engine: str, jobs: int | None) -> _Findings:
    found = _Findings({name: Counter() for name, side in request.sides.items() if side is None})
    if not (found.token_counts or request.features):
        return found
    wanted = request.dialect, list(found.token_counts), request.features is not None
    paths = [file.path for file in text.files if file.path]
    surveys = run_tasks(survey_part, wanted, text.parts(), engine=engine, jobs=jobs, paths=paths, input_bytes=text.size)
    first = 0
    with closing(surveys), Progress("reading pairs", text.size) as progress:
        for survey in surveys:
            for name, counts in survey.token_counts.items():
                found.token_counts[name].update(counts)
            found.keys.append([key if isinstance(key, str) else str(first + key) for key in survey.keys if key != ""])
            found.first_positions.append(first if any(isinstance(key, int) for key in survey.keys) else 0)
            first += survey.position_count
            progress.advance(survey.size)
    return found


def _count_unknown(name: str, file: InputFile, finished: Sequence[Finished], problems: Problems) -> int:
    """One warning for all the unknown tokens of a side, at the first of them."""
    found, lines_before = [], 0
    for result in finished:
        if unknown := result.info["unknown"].get(name):
            found.append({**unknown, "line": lines_before + unknown["line"]})
        lines_before += result.line_count
    total: int = sum(unknown["count"] for unknown in found)
    if total:
        message = f"{count(total, f'unknown {name} token')} became <unk>, the first in {found[0]['text']}"
        problems.warning(file.name, found[0]["line"], f"{message}; extend the vocabulary if that is too many")
    return total
