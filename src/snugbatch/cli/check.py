"""`snugbatch check`"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from snugbatch.cli.options import Json, Root, Store
from snugbatch.cli.output import note, print_json, say
from snugbatch.core.problems import DataError, Problem, count, listing

if TYPE_CHECKING:
    from snugbatch.datasets.stored import StoredDataset


def command(store: Store, root: Root = None, as_json: Json = False) -> None:
    """Verify every file of a store against its hash, and name each that is damaged or missing."""
    data, faults = _examined(store, root)
    if as_json:
        print_json({"store": str(store), "ok": not faults, "problems": [asdict(fault) for fault in faults]})
    if faults or data is None:
        for fault in faults:
            note(fault)
        raise DataError(f"{store}: {count(len(faults), 'fault')}")
    if data.problems:
        note(f"The build met {count(len(data.problems), 'problem')}:\n{listing(data.problems)}")
    if not as_json:
        shards = count(data.summary()["shards"], "shard")
        say(f"{store} is ok: {count(len(data), 'sample')} in {shards}, and every hash matches")


def _examined(store: Path, root: Path | None) -> tuple["StoredDataset | None", list[Problem]]:
    from snugbatch.cli.opening import open_with_root
    from snugbatch.storage.store import find_damage

    try:
        if damage := list(find_damage(store)):  # Before opening, which would stop at the files of a wrong size.
            return None, damage
        data = open_with_root(store, root)
        return data, data._check_files()
    except DataError as error:
        return None, error.problems
