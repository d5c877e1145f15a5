"""The wheel, in a fresh environment outside the checkout, with no extra."""

import filecmp
import os
import shutil
import subprocess
import sys
import venv
from importlib.metadata import version
from pathlib import Path

import pytest

import snugbatch
from snugbatch.cli.main import main

PROJECT = Path(__file__).parent.parent
PACKAGE = Path(snugbatch.__file__).parent

# For each extra, the first thing that a user would do that needs it.
USES = {
    "report": "sb.Report([1, 2], sb.Packed(4))",
    "torch": "sb.Loader(sb.open_store('demo/stores/tokens'), sb.Packed(512), tensors='torch')",
    "hf": "sb.Tokens.build(['some text'], 'by-name', tokenizer='gpt2')",
    "torch,hf": "import snugbatch.integrations.transformers",
    "audio": "sb.Records.build([b'RIFF'], 'sound', fields={'audio': sb.fields.Audio()})",
    "hdf5": "sb.Pairs.build('demo/inputs/train.en', 'demo/inputs/train.es', 'with-frames', features='frames.h5')",
    "lmdb": "sb.open_store('demo/stores/lines').export('lmdb', format='vietocr')",
    "remote": "sb.open_store('memory://store')",
    "ray": "sb.Tokens.build(['some text'], 'on-ray', tokenizer='bytes', engine='ray')",
}


def run(folder, *command):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def pip(folder, *arguments):
    ran = run(folder, sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments)
    assert ran.returncode == 0, ran.stderr


def lend_compiled_kernels(installed):
    """Saves the minute that compiling would take. Numba accepts a cache whose source has the same time and size."""
    for source in PACKAGE.rglob("*.py"):
        twin = installed / source.relative_to(PACKAGE)
        if twin.exists() and filecmp.cmp(source, twin, shallow=False):
            shutil.copystat(source, twin)
            (twin.parent / "__pycache__").mkdir(exist_ok=True)
            for compiled in source.parent.glob(f"__pycache__/{source.stem}.*.nb[ic]"):
                shutil.copy(compiled, twin.parent / "__pycache__")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with the environment in `env`, in which `snugbatch demo --out demo` has run."""
    folder = tmp_path_factory.mktemp("install")
    pip(folder, "wheel", "--no-deps", PROJECT)
    venv.create(folder / "env")
    (folder / "same.txt").write_text("".join(f"{name}=={version(name)}\n" for name in ("numba", "llvmlite", "numpy")))
    pip(folder, "--python", "env/bin/python", "install", "--no-compile", "-c", "same.txt", *folder.glob("*.whl"))

    assert main(["demo", "--out", str(folder / "warm-up")]) == 0
    lend_compiled_kernels(next(folder.glob("env/lib/*/site-packages/snugbatch")))
    ran = run(folder, "env/bin/snugbatch", "demo", "--out", "demo")
    assert ran.returncode == 0, ran.stderr
    return folder


def test_the_demo_and_its_script_run(home):
    ran = run(home, "env/bin/python", "demo/snugbatch_demo.py")
    assert (ran.returncode, ran.stdout.count(" steps\n")) == (0, 6), ran.stderr


def test_the_wheel_holds_the_files_that_are_not_python(home):
    def data_files(package):
        files = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {path.relative_to(package) for path in files if path.suffix != ".py"}

    assert Path("py.typed") in data_files(PACKAGE)
    assert data_files(next(home.glob("env/lib/*/site-packages/snugbatch"))) == data_files(PACKAGE)


def test_each_missing_extra_names_its_install_command(home):
    (home / "frames.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    attempts = [f"try: {use}\nexcept ImportError as error: print(error)" for use in USES.values()]
    ran = run(home, "env/bin/python", "-c", "\n".join(["import snugbatch as sb", *attempts]))
    assert ran.returncode == 0, ran.stderr
    for extra, message in zip(USES, ran.stdout.splitlines(), strict=True):
        assert f'pip install "snugbatch[{extra}]"' in message


def test_the_command_line_gives_the_install_command_without_a_traceback(home):
    ran = run(home, "env/bin/snugbatch", "plan", "demo/stores/tokens", "--html", "report.html")
    assert ran.returncode == 2
    assert ran.stderr.startswith("error: The HTML report needs jinja2")
    assert 'pip install "snugbatch[report]"' in ran.stderr
