"""`snugbatch check`"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from snugbatch.cli.options import Json, Root, Store
from snugbatch.cli.output import note, print_json, say
from snugbatch.core.credentials import without_credentials
from snugbatch.core.problems import DataError, Problem, count, listing

if TYPE_CHECKING:
    from snugbatch.datasets.stored import StoredDataset


def command(
    store: Store,
    held_out: Annotated[
        str | None, Option(metavar="STORE", help="Also name each sample of this store whose subject is in the first.")
    ] = None,
    root: Root = None,
    as_json: Json = False,
) -> None:
    """Verify every file of a store against its hash, and name each that is damaged or missing."""
    data, faults = _examined(store, root)
    if data is not None and held_out is not None and not faults:
        faults = _shared_samples(data, held_out)
    store = without_credentials(store)
    if as_json:
        print_json({"store": store, "ok": not faults, "problems": [asdict(fault) for fault in faults]})
    if faults or data is None:
        for fault in faults:
            note(fault)
        raise DataError(f"{store}: {count(len(faults), 'fault')}")
    if data.problems:
        note(f"The build met {count(len(data.problems), 'problem')}:\n{listing(data.problems)}")
    if not as_json:
        say(f"{data.path} is ok: {count(len(data), 'sample')} {data._store.soundness}")


def _shared_samples(train: "StoredDataset", store: str) -> list[Problem]:
    from snugbatch.datasets.kinds import open_store

    held_out = open_store(store)
    leaked, trained = held_out.select(held_out.overlap(train)), train.select(train.overlap(held_out))
    subjects, mates = (data._hashes("subject") for data in (leaked, trained))
    assert subjects is not None and mates is not None
    firsts = {subject: index for index, subject in reversed(list(enumerate(mates.tolist())))}
    places = (":".join(map(str, filter(None, trained.place(firsts[subject])))) for subject in subjects.tolist())
    fault = "this held-out sample has the subject of {}, which is trained on; remove one of them"
    return [Problem(*leaked.place(index), fault.format(place)) for index, place in enumerate(places)]


def _examined(store: str, root: Path | None) -> tuple["StoredDataset | None", list[Problem]]:
    from snugbatch.cli.opening import open_with_root
    from snugbatch.storage.store import find_damage

    try:
        # A folder before opening it, which would stop at the files of a wrong size.
        if (is_folder := (folder := Path(store).expanduser()).is_dir()) and (damage := list(find_damage(folder))):
            return None, damage
        data = open_with_root(store, root)
        return data, ([] if is_folder else list(data._store.find_damage())) or data._check_files()
    except DataError as error:
        return None, error.problems
