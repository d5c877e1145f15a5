"""The layouts of LJSpeech, LibriSpeech and Kaldi, listed as records with `id`, `audio` and `text`."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from snugbatch.core.files import file_size
from snugbatch.core.findings import DOUBTED, Findings
from snugbatch.core.problems import BadRecordError, quote
from snugbatch.inputs.compression import ByteStream
from snugbatch.inputs.files import InputFile
from snugbatch.inputs.listing import Entry, ListedSource
from snugbatch.inputs.sources import Inputs, Reading
from snugbatch.inputs.text import read_lines

_Lister: TypeAlias = Callable[[InputFile, str | None, Findings], Iterator[Entry]]
#: By its ID, each line's number and what follows the ID.
_Table: TypeAlias = dict[str, tuple[int, str]]

_KALDI_FILES = ("wav.scp", "segments", "text", "utt2spk")
_SEGMENT = re.compile(r"(\S+)\s+(\d*\.?\d+)\s+(?:-1(?:\.0*)?|(\d*\.?\d+))(?:\s+(\d+))?")
_BYTES_A_SECOND = 16_000


def as_corpus(given: Any, found: Inputs, reading: Reading) -> Inputs:
    """The clips that these inputs list, if they are in one of the layouts. Otherwise the inputs as they are."""
    is_folder = isinstance(given, str | os.PathLike) and Path(given).expanduser().is_dir()
    kaldi = Path(given, "wav.scp").expanduser().absolute() if is_folder else None
    files = [InputFile(kaldi, kaldi.name)] if kaldi and kaldi.is_file() else found.files
    listers = {file: lister for file in files if (lister := _lister_for(file))}
    if not listers:
        return found

    def entries(findings: Findings) -> Iterator[Entry]:
        for file, lister in listers.items():
            yield from lister(file, reading.encoding, findings)

    beside = [own for file in listers if listers[file] is _kaldi for own in _kaldi_files(file).values()]
    source = partial(ListedSource, next(iter(listers)), reading, entries, _weight)
    return Inputs(list(dict.fromkeys([*listers, *beside])), lambda: [source()], reading.root if beside else None)


def _lister_for(file: InputFile) -> _Lister | None:
    if file.path is None:
        return None
    if file.path.name == "metadata.csv" and _names_wavs(file.path):
        return _ljspeech
    return _kaldi if file.path.name == "wav.scp" else _librispeech if file.name.endswith(".trans.txt") else None


def _names_wavs(table: Path) -> bool:
    """Whether its first line has bars but is no header, and some line starts with the ID of a clip in `wavs`."""
    lines = ByteStream(str(table)).start.decode("utf-8-sig", errors="replace").splitlines()
    has_header = not lines or "|" not in lines[0] or "text" in lines[0].lower().split("|")
    return not has_header and any(file_size(f"{table.parent}/wavs/{line.partition('|')[0]}.wav") for line in lines)


def _ljspeech(file: InputFile, encoding: str | None, found: Findings) -> Iterator[Entry]:
    """`text` is the last column, which spells out what is said."""
    for name, (line, rest) in _table(file, encoding, found, "|").items():
        texts = rest.split("|")
        record = {"id": name, "audio": f"wavs/{name}.wav", "text": texts[-1].strip() or texts[0], "raw_text": texts[0]}
        stray = BadRecordError(f"{quote(rest)} is more than a text and its normalised form; remove the stray bar")
        yield Entry(file, line, record if len(texts) <= 2 else stray)


def _librispeech(file: InputFile, encoding: str | None, found: Findings) -> Iterator[Entry]:
    table = _table(file, encoding, found)
    for name, (line, text) in table.items():
        yield Entry(file, line, {"id": name, "audio": f"{name}.flac", "text": text, "speaker": name.partition("-")[0]})
    assert file.path is not None
    for clip in sorted(file.path.parent.glob(f"{file.path.name.removesuffix('.trans.txt')}-*.flac")):
        if clip.stem not in table:
            message = "no line is about {n clip}, such as {first}, so the store lacks them; add the lines"
            found.tally(DOUBTED, message, file.name, None, example=quote(clip.name))


def _kaldi(file: InputFile, encoding: str | None, found: Findings) -> Iterator[Entry]:
    files = _kaldi_files(file)
    tables = {name: _table(own, encoding, found) for name, own in files.items()}
    listing = "segments" if "segments" in files else "wav.scp"
    notes = {key: tables.get(name, {}) for key, name in (("text", "text"), ("speaker", "utt2spk"))}
    for name, (line, rest) in tables[listing].items():
        record = {"id": name, **{key: table[name][1] for key, table in notes.items() if name in table}}
        clip = _segment(rest, tables["wav.scp"]) if listing == "segments" else _clip(rest)
        yield Entry(files[listing], line, record | clip if isinstance(clip, dict) else clip)
    for name, (line, _) in notes["text"].items():
        if name not in tables[listing]:
            found.problems.error(files["text"].name, line, f"{listing} lacks {quote(name)}; add it, or remove the line")


def _segment(line: str, recordings: _Table) -> dict[str, Any] | BadRecordError:
    """An end of -1 is the recording's."""
    if not (parts := _SEGMENT.fullmatch(line)):
        return BadRecordError(f"{quote(line)} is not a recording's ID, a start and an end in seconds; correct it")
    recording, start, end, channel = parts.groups()
    if recording not in recordings:
        return BadRecordError(f"wav.scp lacks {quote(recording)}; add it, or remove the line")
    return _clip(recordings[recording][1], start=start, end=end, channel=channel)


def _clip(path: str, **cut: str | None) -> dict[str, Any] | BadRecordError:
    if path.endswith("|"):
        return BadRecordError(f"{quote(path)} is a command, and a build runs none; give the path of a sound file")
    return {"audio": path, **cut}


def _kaldi_files(scp: InputFile) -> dict[str, InputFile]:
    assert scp.path is not None
    paths, folder = map(scp.path.with_name, _KALDI_FILES), scp.name.removesuffix("wav.scp")
    return {path.name: InputFile(path, folder + path.name) for path in paths if path.is_file()}


def _table(file: InputFile, encoding: str | None, found: Findings, separator: str | None = None) -> _Table:
    assert file.path is not None
    table: _Table = {}
    for line, text in read_lines(file.path, found.problems, encoding=encoding):
        name, rest, *_ = *text.strip().split(separator, 1), "", ""
        if name in table:
            found.problems.error(file.name, line, f"{quote(name)} is on line {table[name][0]} too; remove one")
        elif text.strip():
            table[name] = line, rest
    return table


def _weight(entry: Entry) -> float:
    """As for `Audio`: about a byte for each sample."""
    if not isinstance(record := entry.record, dict):
        return 0
    if record.get("end"):
        return _BYTES_A_SECOND * max(float(record["end"]) - float(record["start"]), 0)
    return file_size(Path(entry.file.location or "").parent / record["audio"]) or 15 * _BYTES_A_SECOND
