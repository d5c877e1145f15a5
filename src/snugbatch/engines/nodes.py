"""Checking, before any work, that each node of a Ray cluster has our release and sees our files."""

import errno
import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from snugbatch.engines.cluster import connect

# Of more paths than this, an even sample is tried: every node would otherwise ask the file server about every one.
_PATHS_TRIED = 10_000


def check_nodes(paths: Sequence[Path]) -> None:
    """Raise unless every node that has a CPU runs this release and sees each path as this machine does."""
    ray = connect()
    on_node = import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
    tried = [str(path.absolute()) for path in paths[:: len(paths) // _PATHS_TRIED + 1]]

    def probe(paths: list[str]) -> tuple[str | None, list[int | None]]:
        """Return the release and the files' sizes. Nested, so that Ray can send it to a node without snugbatch."""
        try:
            release = import_module("snugbatch").__version__
        except ImportError:
            release = None
        # A folder's own size means nothing, and an empty file's is 0 too.
        sizes = [os.path.getsize(path) * os.path.isfile(path) if os.access(path, os.R_OK) else None for path in paths]  # noqa: PTH113, PTH202
        return release, sizes

    remote_probe, shared_paths = ray.remote(num_cpus=0)(probe), ray.put(tried)
    answers = [
        (node, remote_probe.options(scheduling_strategy=on_node(node["NodeID"], soft=False)).remote(shared_paths))
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    ]
    our_release, our_sizes = probe(tried)
    for node, answer in answers:
        try:
            release, sizes = ray.get(answer)
        except ray.exceptions.RayError:  # The node has just left, so it will get no task.
            continue
        name = f"Ray node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        if release != our_release:
            has = f"has snugbatch {release}" if release else "lacks snugbatch"
            raise ChildProcessError(f"{name} {has}; install snugbatch {our_release} on every node")
        for path, our_size, size in zip(tried, our_sizes, sizes, strict=True):
            if our_size is not None and size != our_size:
                message = (
                    f"{name} cannot see this, or has another file of that name;"
                    " keep the inputs and the output on a file system that every node mounts at the same path"
                )
                raise FileNotFoundError(errno.ENOENT, message, path)
