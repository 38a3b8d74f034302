"""Timing that both sides share."""

import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.untrained import list_sample_files


def count_timed_epochs(device: str) -> int:
    """The epochs to time after the first. A GPU's are so short that their median is taken."""
    return 1 if device == "cpu" else 3


def read_images(files: Iterable[Path]) -> list[np.ndarray]:
    return [np.asarray(cv2.imread(str(file), cv2.IMREAD_COLOR_RGB)) for file in files]


def measure_list_time(process_images: Callable[[list[np.ndarray]], object], source: str) -> dict[str, Any]:
    """The time for all decoded images of the directory `source`, after a call on a sample of them."""
    process_images(read_images(list_sample_files(source)))
    images = read_images(sorted(Path(source).iterdir()))
    start = time.perf_counter()
    process_images(images)
    return {"seconds": time.perf_counter() - start}


def measure_slope(validate: Callable[[str], object], small_data: str, data: str) -> float:
    """The seconds that dataset `data` takes beyond `small_data`, which cancels the cost of loading and plots."""
    validate(small_data)  # the first call also pays for lazy imports
    seconds = []
    for dataset in (small_data, data):
        start = time.perf_counter()
        validate(dataset)
        seconds.append(time.perf_counter() - start)
    return seconds[1] - seconds[0]


def measure_single_image_latency(detect: Callable[[Any], object], source: str) -> dict[str, Any]:
    """The median time for a decoded image, once each shape has run."""
    images, durations = read_images(list_sample_files(source)), []
    for image in images * 3:
        start = time.perf_counter()
        detect(image)
        durations.append(time.perf_counter() - start)
    return {"seconds": statistics.median(durations[len(images) :])}
