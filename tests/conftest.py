import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from snugbatch.cli.main import main

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# No deadline: the first example of a test may compile a kernel.
settings.register_profile(
    "quick", max_examples=60, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=3000, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("--no-skips"):
        cause = getattr(report, "wasxfail", None) or str(report.longrepr)
        vars(report).pop("wasxfail", None)
        report.outcome, report.longrepr = "failed", f"--no-skips: {cause}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


@pytest.fixture(scope="session")
def outside_data():
    """The folder of real and legacy data, which is not part of the repository."""
    folder = os.environ.get("SNUGBATCH_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set SNUGBATCH_DATA to the folder of outside data to run this test")
    return Path(folder).resolve()


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process: `cli("plan", store, "--json").json`."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Ran(status, *capsys.readouterr())

    return run
