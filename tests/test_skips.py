import shutil
import subprocess
import sys
from pathlib import Path


def test_under_no_skips_each_way_of_skipping_fails(tmp_path):
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_module')\n")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\n"
        "def test_passes(): pass\n"
        "def test_skips(): pytest.skip('the cause')\n"
        "@pytest.mark.skipif(True, reason='a mark')\n"
        "def test_marked(): pass\n"
        "@pytest.mark.xfail\n"
        "def test_expected_to_fail(): 1 / 0\n"
    )
    command = [sys.executable, "-m", "pytest", "--no-skips", "--continue-on-collection-errors"]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 1
    assert "2 failed, 1 passed, 2 errors" in ran.stdout
    assert "the cause" in ran.stdout
