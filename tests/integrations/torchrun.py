"""The real torchrun with two processes, kept to loopback."""

import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# torch looks up the name of each address that it connects to. In a network of our own, no such query can leave.
_OWN_NETWORK = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
_ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def torchrun(module, *arguments):
    """Run a module on two ranks. Gives the output, or fails with it."""
    isolated = shutil.which("unshare") and subprocess.run([*_OWN_NETWORK, "true"], capture_output=True).returncode == 0
    environment = os.environ | _ON_THE_CPU | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    command = [
        *(_OWN_NETWORK if isolated else []),
        sys.executable,
        "-m",
        "tests.integrations.torchrun",
        module,
        *map(str, arguments),
    ]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **options) as launcher:
        try:
            output, _ = launcher.communicate(timeout=280)
        finally:
            launcher.send_signal(signal.SIGTERM)  # on which torchrun stops its ranks
    assert launcher.returncode == 0, output
    return output


def _launch(module, *arguments):
    from torch.distributed import TCPStore, run

    # The ranks are forked from here, so that the slow imports are made once.
    script = ["--start-method=fork", "--run-path", importlib.import_module(module).__file__, *arguments]

    # torchrun would listen on every interface. It shares a store that is open already on its port.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={store.port}", *script])


if __name__ == "__main__":
    _launch(*sys.argv[1:])
