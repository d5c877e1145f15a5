"""Each release's archive has its `inputs`, `stores` and `uploads`, and in `runs.json` what it read from them."""

import io
import json
import tarfile
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "fixtures/saved"
RELEASES = ["4d40fcf", "405a657"]
#: The last has today's formats: store 2, uploaded index 2 and loader state 3.
ARCHIVES = [*RELEASES, "format-2"]
#: Where the archives say that they were made.
ORIGIN = "/data/saved"


def opened(release, mode="r"):
    return tarfile.open(FOLDER / f"{release}.tar.xz", f"{mode}:xz")


@cache
def saved_runs(release):
    with opened(release) as archive:
        return json.load(archive.extractfile("runs.json"))


def pack(folder, release):
    """Without owners or times."""
    with opened(release, "w") as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
            entry.size = path.stat().st_size
            archive.addfile(entry, io.BytesIO(path.read_bytes()))


def unpack(release, folder):
    with opened(release) as archive:
        archive.extractall(folder, filter="data")


def local_files(folder):
    """The files of the stores that hold absolute paths."""
    return [*folder.glob("*/*/sources.json"), *folder.glob("*/*/problems.jsonl")]


def replace_paths(folder, old, new):
    for file in local_files(folder):
        file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")
