"""The time that each stage of inference takes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Stage = Literal["read", "network", "suppress"]  # the keys of metrics.json


class StageTimer:
    """Accumulates the wall-clock `seconds` of each stage, summed over threads."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = dict.fromkeys(get_args(Stage), 0.0)
        self._lock = threading.Lock()

    @contextmanager
    def measure_stage(self, stage: Stage) -> Iterator[None]:
        """Add the duration of the `with` block to `stage`."""
        start_time = time.perf_counter()
        yield
        with self._lock:
            self.seconds[stage] += time.perf_counter() - start_time
