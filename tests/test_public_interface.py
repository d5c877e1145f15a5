import subprocess
import sys

from tests.public_interface import PINNED, public_interface


def test_names_signatures_and_flags_are_as_pinned():
    pinned, present = set(PINNED.read_text("utf-8").splitlines()), set(public_interface(is_shown=lambda _: True))
    assert sorted(pinned - present) == [], "programs that follow the docs rely on these"


def test_importing_loads_no_extra():
    program = "import sys, snugbatch as sb; [getattr(sb, name) for name in sb.__all__]; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "snugbatch.loading.loader" in loaded
    assert not {"torch", "transformers", "tokenizers", "h5py", "lmdb", "ray", "matplotlib", "jinja2"} & set(loaded)
