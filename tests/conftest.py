import logging
import os
import shutil
from pathlib import Path

os.environ["SKYOLO_OFFLINE"] = "1"
os.environ["SKYOLO_CPU_BF16"] = "0"  # --precision auto is then fp32 on every CPU, which the parity tests need
os.environ["OMP_NUM_THREADS"] = "1"  # the suite runs a process on each core

import pytest
from hypothesis import HealthCheck, settings

from skyolo.cli.main import run_command
from skyolo.synthetic import write_dataset
from tests.helpers import TINY_WEIGHTS
from utils.core.console import log

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SKYOLO_CACHE", str(tmp_path / "cache"))
    log.setLevel(logging.INFO)


@pytest.fixture(scope="session")
def real():
    if not os.environ.get("SKYOLO_TEST_DATA"):
        pytest.skip("SKYOLO_TEST_DATA does not name the directory of real data")
    return Path(os.environ["SKYOLO_TEST_DATA"])


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The YAML of a generated dataset, which no test may change."""
    return write_dataset(tmp_path_factory.mktemp("data"), {"train": 12, "val": 6}, 128, seed=7)


@pytest.fixture
def dataset_copy(data, tmp_path):
    return Path(shutil.copytree(data.parent, tmp_path / "own")) / "data.yaml"


@pytest.fixture
def weights(tmp_path):
    """A model that finds the generated objects."""
    return Path(shutil.copy(TINY_WEIGHTS, tmp_path / "tiny.pt"))


@pytest.fixture
def cli(capsys):
    """Runs a command, checks its exit status, and returns all that it printed."""

    def run_cli(*arguments, status=0):
        capsys.readouterr()
        returned = run_command([str(argument) for argument in arguments])
        printed = "".join(capsys.readouterr())
        assert returned == status, printed
        return printed

    return run_cli
