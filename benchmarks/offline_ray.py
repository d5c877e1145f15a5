"""The one place where tests and benchmarks start Ray: so that it asks nothing of any other host, and cannot.

Read in the source of Ray 2.61, which by default reaches out in four ways:

- The usage module, which runs even without the dashboard, asks three cloud metadata addresses which cloud this is,
  unless `~/ray_bootstrap_config.yaml` exists.
- With usage statistics off, it still posts one "disabled" report to its makers, unless `ray.init` started the head.
  That is the DNS look-up of `ray start` and `cluster_utils.Cluster`, so here `ray.init` starts the head.
- It finds its own address by routing to a public DNS server, unless `RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER` is 0.
- A node with a TPU asks Google's metadata server about it.

Behind those switches stands a network namespace with only loopback. A process namespace goes with it, so all of Ray's
processes end with the one that is started here.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from snugbatch.engines.outcomes import outcome_of

_SWITCHES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_NODE = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 200 << 20}
_UNSHARE = ["unshare", *(["--map-root-user"] if os.geteuid() else []), "--net", "--pid", "--mount-proc", "--kill-child"]
LOOPBACK_ONLY = [*_UNSHARE, "sh", "-c", 'ip link set lo up && "$@"; exit', "sh"]


class NoNamespaceError(Exception):
    """This machine cannot cut Ray off from the network, so Ray must not start."""


@contextmanager
def sealed_process() -> Iterator[Callable[..., Any]]:
    """Gives `call(function, *arguments)`, which runs an importable function in a process that is fit to start Ray."""
    try:
        subprocess.run([*LOOPBACK_ONLY, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", error)
        raise NoNamespaceError(f"Ray needs a network namespace with only loopback: {cause}") from None

    ours, theirs = socket.socketpair()
    # Directly in /tmp, since Ray's sockets lie deep within, and their paths may not pass 107 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {name: value for name, value in os.environ.items() if not _steers_ray(name)}
        # The caller's path stays, so that the workers import the same snugbatch as it does.
        search_path = filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")])
        scratch = {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": os.pathsep.join(search_path)}
        with theirs:
            process = subprocess.Popen(
                [*LOOPBACK_ONLY, sys.executable, "-m", __name__, str(theirs.fileno())],
                env={**inherited, **_SWITCHES, **scratch},
                pass_fds=[theirs.fileno()],
            )
        with process, Connection(ours.detach()) as channel:

            def call(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
                channel.send(partial(function, *arguments, **options))
                return channel.recv().unwrap()

            try:
                yield call
            finally:
                channel.close()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                process.kill()


def start_head() -> None:
    """In the sealed process: start a cluster of one node with one CPU, and connect to it."""
    _refuse_unless_sealed()
    import ray

    ray.init("local", include_dashboard=False, logging_level="error", log_to_driver=False, **_NODE)


def add_node() -> str:
    """In the sealed process: add a node with one CPU, and return its id."""
    _refuse_unless_sealed()
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    any_ports = {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0}
    head = ray.get_runtime_context().gcs_address
    node = Node(RayParams(gcs_address=head, include_log_monitor=False, **any_ports, **_NODE), spawn_reaper=False)
    while node.node_id not in {known["NodeID"] for known in ray.nodes()}:
        time.sleep(0.05)
    return node.node_id


def _steers_ray(name: str) -> bool:
    return name.startswith("RAY_") or name.lower().endswith("_proxy")


def _refuse_unless_sealed() -> None:
    switched = _SWITCHES.items() <= os.environ.items() and (Path.home() / "ray_bootstrap_config.yaml").is_file()
    if not switched or [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise NoNamespaceError("Ray may be started only through sealed_process")


if __name__ == "__main__":
    with Connection(int(sys.argv[1])) as parent, suppress(EOFError):
        os.set_inheritable(parent.fileno(), False)
        _refuse_unless_sealed()
        while True:
            parent.send(outcome_of(parent.recv()))
    os._exit(0)
