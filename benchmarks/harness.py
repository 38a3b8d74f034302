"""Running contenders in turn, each in its own process, and tabulating them."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from utils.io.tables import format_markdown_table

ROOT = Path(__file__).resolve().parent.parent
MAX_SECONDS = 1800
SKIP_PREFIX = "Skipped: "
# The environment's equivalent of what skyolo's command line asks of glibc.
TUNED_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "2000000000", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


class ContenderError(Exception):
    """A contender's process failed. The message ends with its output."""


@dataclass(frozen=True)
class Contender:
    """A function of one of the benchmark's modules, which returns its `seconds` and perhaps a `note`."""

    function: str
    arguments: Mapping[str, Any]
    peers_python: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)

    def run(self, scratch_directory: Path) -> dict[str, Any]:
        command = [self.peers_python or sys.executable, "-m", "benchmarks.child", self.function]
        command.append(json.dumps(self.arguments, default=str))
        environment = {**os.environ, **self.environment, "SKYOLO_OFFLINE": "1", "YOLO_OFFLINE": "true"}
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment["YOLO_CONFIG_DIR"] = str(scratch_directory)
        isolation = _get_network_isolation_command() if self.peers_python else []
        with tempfile.TemporaryFile("w+") as output:
            start = time.perf_counter()
            status = subprocess.call(
                [*isolation, *command],
                cwd=scratch_directory,
                env=environment,
                stdout=output,
                stderr=output,
                timeout=MAX_SECONDS,
            )
            whole = time.perf_counter() - start
            output.seek(0)
            text = output.read()
        if status:
            raise ContenderError(f"{self.function} failed:\n{text[-3000:]}")
        return {"whole": whole} | json.loads(text.rpartition("RESULT ")[2].splitlines()[0])


def read_processor_name() -> str:
    """Return the CPU's model, and whether it has the instructions with which --precision auto takes bf16."""
    description = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", description)
    return f"{name[1] if name else platform.machine()} {'with' if 'bf16' in description else 'without'} bf16"


@cache
def _get_network_isolation_command() -> list[str]:
    """Ultralytics probes the network on import, so it gets none where the system allows that."""
    command = ["unshare", "-n"]
    return command if not subprocess.call(" ".join([*command, "true"]), shell=True, stderr=subprocess.DEVNULL) else []


@cache
def is_peer_installed(peers_python: str, package: str) -> bool:
    """Whether `peers_python` exists and has `package`. If not, print that the package's rows are skipped."""
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    is_installed = Path(peers_python).is_file() and not subprocess.call([peers_python, "-c", probe])
    if not is_installed:
        print(f"\n{SKIP_PREFIX}every row of {package}: {peers_python} lacks it (make .venv-peers/.installed)")
    return is_installed


def compare_contenders(
    title: str, contenders: Mapping[str, Contender], repeats: int, scratch_directory: Path, items: int = 1
) -> None:
    """Print a table. Ratios are against the first contender; times are for each of `items`."""
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            runs[name].append(contender.run(scratch_directory))
    first = statistics.median(run["seconds"] for run in next(iter(runs.values())))
    unit, factor = ("ms each", 1000 / items) if items > 1 else ("Seconds", 1)
    rows = []
    for name, contender_runs in runs.items():
        seconds = [run["seconds"] for run in contender_runs]
        median, whole = statistics.median(seconds), statistics.median(run["whole"] for run in contender_runs)
        spread, peak = (
            f"{min(seconds) * factor:.3g}-{max(seconds) * factor:.3g}",
            max(run["peak"] for run in contender_runs),
        )
        rows.append(
            [
                name,
                f"{median * factor:.3g}",
                spread,
                f"{first / median:.2f}",
                f"{whole:.1f}",
                peak,
                contender_runs[-1].get("note", ""),
            ]
        )
    header = ["", unit, "Range", "Speed-up", "Process, s", "Peak MB", "Result"]
    print(f"\n### {title}\n\n{format_markdown_table(header, rows)}", end="", flush=True)
