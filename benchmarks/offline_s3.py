"""The one place where tests and benchmarks get an S3 server: so that no client can ask anything of another host.

S3 clients ask a cloud's metadata address for credentials and a region by default. Here that look-up is switched off,
the credentials are made up, and behind both stands a network namespace with only loopback.
"""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.offline_ray import LOOPBACK_ONLY, NoNamespaceError

ROOT = Path(__file__).parent.parent
BUCKET = "s3://bucket"
SWITCHES = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "made-up-key",
    "AWS_SECRET_ACCESS_KEY": "made-up-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def run_sealed(*arguments: object, timeout: float = 280) -> str:
    """Run Python with these arguments where nothing but loopback can be reached. Gives its standard output."""
    try:
        subprocess.run([*LOOPBACK_ONLY, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", error)
        raise NoNamespaceError(f"an S3 client needs a network namespace with only loopback: {cause}") from None
    inherited = {name: value for name, value in os.environ.items() if not _steers_clients(name)}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [*LOOPBACK_ONLY, sys.executable, *map(str, arguments)]
    environment = {**inherited, **SWITCHES, "PYTHONPATH": path}
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout, check=False)
    if ran.returncode:
        raise RuntimeError(f"exit status {ran.returncode}\n{ran.stdout}\n{ran.stderr}")
    return ran.stdout


def refuse_unless_sealed() -> None:
    if not SWITCHES.items() <= os.environ.items() or [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise NoNamespaceError("this may be run only through run_sealed")


@contextmanager
def s3_server(around: Callable[[Any], Any] = lambda application: application) -> Iterator[str]:
    """In the sealed process: moto with one empty bucket, whose URL it gives. `around` wraps its WSGI application."""
    refuse_unless_sealed()
    import s3fs
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, around(create_backend_app("s3")), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{server.port}"
    try:
        s3fs.S3FileSystem(skip_instance_cache=True).mkdir(BUCKET)
        yield BUCKET
    finally:
        server.shutdown()


def _steers_clients(name: str) -> bool:
    return name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy")
