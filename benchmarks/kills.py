"""Kills training and detection at random moments, and checks that each resumes to the uninterrupted result.

python -m benchmarks.kills [COUNT]
"""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import ROOT
from models.checkpoints.checkpoint import load_checkpoint
from skyolo.cli.main import run_command
from skyolo.synthetic import write_dataset


def read_training_outputs(directory: Path) -> object:
    weights = [load_checkpoint(directory / "weights" / name).weights for name in ("best.pt", "last.pt")]
    return [tensor.numpy().tobytes() for each in weights for tensor in each.values()], (
        directory / "results.csv"
    ).read_text()


def read_detection_outputs(directory: Path) -> object:
    files = (
        file
        for file in directory.rglob("*")
        if file.is_file() and file.name != "progress.jsonl" and not file.name.startswith(".skyolo")
    )
    return {file.relative_to(directory): file.read_bytes() for file in files}


def run_trials(
    command: str, flags: list[object], marker: str, result: Callable[[Path], object], root: Path, count: int
) -> int:
    """The moments are spread over the time from `marker`'s appearing to the run's end. Returns how many matched."""
    directory, rng = root / command / "exp", random.Random(0)

    def start_job() -> "subprocess.Popen[bytes]":
        shutil.rmtree(directory, ignore_errors=True)
        arguments = [sys.executable, ROOT / f"{command}.py", *flags, "--project", directory.parent]
        process = subprocess.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while not (directory / marker).exists() and process.poll() is None:
            time.sleep(0.005)
        return process

    process, start_time = start_job(), time.perf_counter()
    process.wait()
    length, expected = time.perf_counter() - start_time, result(directory)
    kills = matches = 0
    while kills < count:
        process = start_job()
        time.sleep(rng.uniform(0, length))
        process.kill()
        if process.wait():  # a run that had already ended is no trial
            kills += 1
            matches += run_command([command, "--resume", str(directory)]) == 0 and result(directory) == expected
    return matches


if __name__ == "__main__":
    count, fixtures = int(sys.argv[1]) if len(sys.argv) > 1 else 20, ROOT / "tests" / "fixtures"
    with tempfile.TemporaryDirectory() as scratch_directory:
        root = Path(scratch_directory)
        data = write_dataset(root / "data", {"train": 16, "val": 4, "test": 150}, 128)
        training = [
            "--data",
            data,
            "--cfg",
            fixtures / "tiny.yaml",
            "--weights",
            "",
            "--img",
            64,
            "--batch",
            4,
            "--epochs",
            8,
            "--noplots",
        ]
        detection = [
            "--weights",
            fixtures / "v1/tiny.pt",
            "--source",
            root / "data/images/test",
            "--save-txt",
            "--save-csv",
            "--save-crop",
        ]
        counts = (
            run_trials("train", training, "weights/last.pt", read_training_outputs, root, count),
            run_trials("detect", detection, "progress.jsonl", read_detection_outputs, root, count),
        )
    print(f"Of {count} kills each, {counts[0]} of training and {counts[1]} of detection resumed to the same result.")
    sys.exit(counts != (count, count))
