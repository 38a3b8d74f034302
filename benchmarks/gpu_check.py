"""`make gpu-check`: run the GPU tests and the side-by-side benchmarks within a time limit, and write one report."""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks.harness import ROOT, SKIP_PREFIX
from utils.core.runtime import count_cores

TIMEOUT_SECONDS = 460  # leaves time to start and to write the report within eight minutes
TEST_TIME_FRACTION = 0.5  # a test that hangs must leave time for the benchmarks
TEST_PATHS = ("tests/test_gpu.py", "tests/test_gpu_inference.py")  # each in a process, since both fail a capture
BENCHMARK_SECTIONS = ("training", "directory", "single", "scene", "validation")


@dataclass(frozen=True)
class StepResult:
    """The report's text for one step, with a line for each thing that failed or was skipped."""

    text: str = ""
    failures: tuple[str, ...] = ()
    skips: tuple[str, ...] = ()


def run_command(command: list[str], timeout: float) -> tuple[int | None, str]:
    """Return the exit status and output of `command`. The status is None if it ran past `timeout` seconds."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the whole group, since each contender is a process
            process.wait()
        output.seek(0)
        return status, output.read()


def run_tests(test_path: str, timeout: float) -> StepResult:
    """Run pytest on `test_path`, and list each failed and skipped test from its JUnit report."""
    with tempfile.TemporaryDirectory() as scratch_directory:
        junit_path = Path(scratch_directory) / "junit.xml"
        command = [sys.executable, "-m", "pytest", test_path, "-q", "--tb=short", f"--junit-xml={junit_path}"]
        status, output = run_command(command, timeout)
        cases = list(ElementTree.parse(junit_path).iter("testcase")) if junit_path.is_file() else []

    def list_cases(*tags: str) -> tuple[str, ...]:
        return tuple(
            f"{case.get('name')}: {child.get('message', '').partition(chr(10))[0]}"
            for case in cases
            for child in case
            if child.tag in tags
        )

    failures = list_cases("failure", "error")
    if status != 0 and not failures:
        failures = (f"pytest ran past {timeout:.0f} s" if status is None else f"pytest exited with status {status}",)
    return StepResult(f"## {test_path}\n\n```\n{output.strip()}\n```", failures, list_cases("skipped"))


def run_benchmarks(device: str, peers_python: str, timeout: float) -> StepResult:
    """Run each benchmark section once, for as many as fit in `timeout` seconds."""
    command = [sys.executable, "-u", "-m", "benchmarks", "--device", device, "--peers", peers_python, "--repeats", "1"]
    status, output = run_command([*command, "--only", *BENCHMARK_SECTIONS], timeout)
    skips = [line.removeprefix(SKIP_PREFIX) for line in output.splitlines() if line.startswith(SKIP_PREFIX)]
    if status is None:
        table_count = output.count("\n### ")  # one table for each section
        skips += [f"the {name} benchmark: the time limit was reached" for name in BENCHMARK_SECTIONS[table_count:]]
    failures = ("a benchmark failed; its output is below",) if status else ()
    return StepResult(f"## Benchmarks\n\n{output.strip()}", failures, tuple(dict.fromkeys(skips)))


def format_report(machine: str, seconds: float, steps: list[StepResult]) -> str:
    def format_list(title: str, lines: list[str]) -> str:
        return f"## {title}\n\n" + ("\n".join(f"- {line}" for line in lines) or "Nothing.")

    parts = [
        f"# GPU check\n\n{machine}. The check took {seconds:.0f} s.",
        format_list("Failed", [line for step in steps for line in step.failures]),
        format_list("Skipped", [line for step in steps for line in step.skips]),
        *(step.text for step in steps if step.text),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the Python that has benchmarks/peers.txt")
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"), help="the Markdown file to write")
    arguments = parser.parse_args()
    start_time = time.monotonic()
    has_gpu = torch.cuda.is_available()
    steps = [run_tests(path, TIMEOUT_SECONDS * TEST_TIME_FRACTION / len(TEST_PATHS)) for path in TEST_PATHS]
    if has_gpu:
        steps.append(run_benchmarks("0", arguments.peers, TIMEOUT_SECONDS - (time.monotonic() - start_time)))
    else:
        steps.append(StepResult(skips=tuple(f"the {name} benchmark: needs a CUDA GPU" for name in BENCHMARK_SECTIONS)))
    gpus = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}" if has_gpu else "No CUDA GPU"
    machine = f"{gpus}, {count_cores()} CPU cores, PyTorch {torch.__version__}, Python {platform.python_version()}"
    report = format_report(machine, time.monotonic() - start_time, steps)
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    arguments.report.write_text(report, encoding="utf-8")
    print(f"{report}\nThe report is in {arguments.report}")
    return int(any(step.failures for step in steps))


if __name__ == "__main__":
    sys.exit(main())
