"""Asking each node of a Ray cluster, before any work, whether it can do its share."""

import errno
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from snugbatch.engines.cluster import connect

# Of more paths than this, an even sample is tried: every node would otherwise ask the file server about every one.
_PATHS_TRIED = 10_000
_PATHS_NAMED = 5


def check_nodes(paths: Sequence[Path]) -> None:
    """Raise unless every node that has a CPU runs this release and sees each path as this machine does."""
    ray = connect()
    on_node = import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
    tried = [str(path.absolute()) for path in paths[:: len(paths) // _PATHS_TRIED + 1]]

    def look(paths: list[str]) -> tuple[str | None, list[int | None]]:
        """Nested, so that it travels by value to a node that lacks snugbatch."""
        try:
            release = import_module("snugbatch").__version__
        except ImportError:
            release = None
        # A folder's own size means nothing, and an empty file's is 0 too.
        sizes = [os.path.getsize(path) * os.path.isfile(path) if os.access(path, os.R_OK) else None for path in paths]  # noqa: PTH113, PTH202
        return release, sizes

    remote_look, shared_paths = ray.remote(num_cpus=0)(look), ray.put(tried)
    answers = [
        (node, remote_look.options(scheduling_strategy=on_node(node["NodeID"], soft=False)).remote(shared_paths))
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    ]
    our_release, our_sizes = look(tried)
    for node, answer in answers:
        try:
            release, sizes = ray.get(answer)
        except ray.exceptions.RayError:  # The node has just left, so it will get no task.
            continue
        if release != our_release:
            has = f"has snugbatch {release}" if release else "lacks snugbatch"
            raise ChildProcessError(f"{_name(node)} {has}; install snugbatch {our_release} on every node")
        if unseen := [
            path for path, ours, theirs in zip(tried, our_sizes, sizes, strict=True) if _differ(ours, theirs)
        ]:
            raise _not_shared(node, unseen)


def _differ(ours: int | None, theirs: int | None) -> bool:
    return ours is not None and ours != theirs


def _name(node: dict[str, Any]) -> str:
    return f"Ray node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def _not_shared(node: dict[str, Any], paths: Sequence[str]) -> FileNotFoundError:
    first, *others = paths
    named = ", ".join(others[:_PATHS_NAMED]) + (" and more" if len(others) > _PATHS_NAMED else "")
    message = (
        f"{_name(node)} cannot see this{f' (nor {named})' if others else ''}, or has another file of that name;"
        " keep the inputs and the output on a file system that every node mounts at the same path"
    )
    return FileNotFoundError(errno.ENOENT, message, first)
