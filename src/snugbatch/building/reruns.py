"""Recognising a call that has been made before, without loading the model's tokenizer that it names.

That would import transformers and torch, which takes many times as long as opening the store.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from snugbatch.building import account, changes
from snugbatch.building.folder import PROBLEMS
from snugbatch.building.locks import lock_folder
from snugbatch.core.credentials import is_url, without_credentials
from snugbatch.core.digests import digest_json
from snugbatch.core.files import stamp, write_whole
from snugbatch.core.functions import digest_function
from snugbatch.core.problems import DataError
from snugbatch.core.remote_files import Host
from snugbatch.inputs.files import matching_paths
from snugbatch.inputs.folders import relative_paths
from snugbatch.storage.sources import SOURCES, read_sources
from snugbatch.storage.store import Store

#: The options that cannot change a store.
_HOW = ("jobs", "engine", "storage_options")


def digest_call(kind: str, given: Mapping[str, Any], inputs: list[str]) -> str | None:
    """Hash a build's arguments with the stamps of all that they name. Those called `inputs` are not its options.

    Gives `None` if the call names no model, or has an argument of which that cannot be told.
    """
    models = {name: own for name, own in given.items() if name.endswith(("tokenizer", "processor"))}
    names = [Path(own).expanduser() for own in models.values() if isinstance(own, str | Path) and own != "bytes"]
    if not names or given.get("overwrite") or any(map(os.path.isfile, names)):
        return None
    with suppress(TypeError, ValueError, OSError, ImportError):  # If it is a fault, the build will name it.
        libraries = [spec and stamp(spec.origin or "") for spec in map(find_spec, ("snugbatch", "transformers"))]
        options = {name: _described(name, own) for name, own in given.items() if name not in (*inputs, *models, *_HOW)}
        paths = (path for name in inputs if name != "out" for path in _as_list(given[name]))
        stamps = [_input_stamps(path, given) for path in paths] + [_model_stamps(name) for name in names]
        shown = {name: own and os.fspath(own) for name, own in models.items()}
        return digest_json([kind, libraries, str(Path.cwd()), sorted(options.items()), sorted(shown.items()), stamps])
    return None


def is_repeated(folder: Path, call: str) -> bool:
    """Whether that call gave the store, and no file has been touched since. If so, warn as it did."""
    with suppress(DataError):
        store = Store(folder)
        sources = store.sources
        are_same = (is_url(path) or stamp(path) == sources.stamps.get(name) for name, path in sources.paths.items())
        if sources.call == call and all(are_same) and changes.has_current_sources(store):
            account.warn_of(store.problems, folder / PROBLEMS)
            account.warn_if_older(store.manifest, folder)
            return True
    return False


def remember(folder: Path, store: Store, call: str) -> None:
    """Note the call in its store, unless that cannot be written or another build is at work there."""
    with suppress(OSError), lock_folder(folder, wait=False):
        if (sources := read_sources(folder)).fingerprint == store.manifest.checksum:
            write_whole(folder / SOURCES, replace(sources, call=call).to_bytes())


def _described(name: str, value: Any) -> Any:
    if isinstance(value, Store):
        return value.manifest.checksum
    if name == "convert" and callable(value):
        return digest_function(value)
    if not isinstance(value, str | os.PathLike):
        return value
    path = os.path.expanduser(value)  # noqa: PTH111 - It may be any text.
    if name == "root":  # Of its files, only those that records name count.
        return path
    if os.path.isdir(path):  # noqa: PTH112
        raise ValueError("an option names a folder")
    return [path, stamp(path)]


def _as_list(inputs: Any) -> list[Any]:
    return list(inputs) if isinstance(inputs, list | tuple) else [] if inputs is None else [inputs]


def _input_stamps(written: Any, given: Mapping[str, Any]) -> list[Any]:
    stamps = []
    for path in matching_paths(written):
        if not is_url(path):
            stamps += _stamps_below(path, given["out"])
            continue
        files = Host(path, given.get("storage_options") or {}).files()[0].values()
        if not all(file.version for file in files):
            raise ValueError("a file has no version")
        stamps += [[file, file.stamp] for file in files]
    return [without_credentials(os.fspath(written)), stamps]


def _model_stamps(name: Path) -> list[Any]:
    """Those of a model's folder, or else of all that the Hub's cache holds of it."""
    if name.is_dir():
        return _stamps_below(str(name), None)
    from huggingface_hub.constants import HF_HUB_CACHE

    return _stamps_below(f"{HF_HUB_CACHE}/models--{'--'.join(name.parts)}", None)


def _stamps_below(path: str, skip: Any) -> list[Any]:
    paths = [path] if Path(path).is_file() else [f"{path}/{own}" for own in relative_paths(path, skip=skip)]
    return [[own, stamp(own)] for own in paths]
