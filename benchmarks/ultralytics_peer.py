"""Ultralytics, through its public interface, in the peers' own environment."""

import contextlib
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import yaml
from ultralytics import YOLO

from benchmarks.timing import count_timed_epochs, measure_single_image_latency, measure_slope
from benchmarks.untrained import VALIDATION_BOX_COUNT, calibrate_batch_norms, compute_thresholds, list_sample_files


def _load_model(weights: str, threads: int) -> Any:
    """Ultralytics leaves one core unused. With `threads`, it gets as many as skyolo does."""
    model = YOLO(weights)
    for event in ("on_predict_start", "on_val_start", "on_train_start") if threads else ():
        model.add_callback(event, lambda _: torch.set_num_threads(threads))
    return model


def _format_result(seconds: float, note: str = "") -> dict[str, Any]:
    return {"seconds": seconds, "note": f"{note}{torch.get_num_threads()} thread(s)"}


def _get_boxes(result: Any) -> Any:
    return result.obb if result.boxes is None else result.boxes


def prepare_model(cfg: str, source: str, weights: str, class_count: int) -> dict[str, Any]:
    """Save an untrained model that has as many classes as skyolo's, and return its thresholds."""
    config_path = Path(weights).with_suffix(".yaml")
    config_path.write_text(yaml.safe_dump(YOLO(cfg).model.yaml | {"nc": class_count}))
    torch.manual_seed(0)
    model = YOLO(str(config_path))
    calibrate_batch_norms(model.model, source)
    model.save(weights)
    results = YOLO(weights).predict(
        [str(file) for file in list_sample_files(source)], conf=1e-12, max_det=VALIDATION_BOX_COUNT
    )
    return compute_thresholds([_get_boxes(result).conf.tolist() for result in results])


def time_directory(
    weights: str, source: str, conf: float, device: str, threads: int, **settings: Any
) -> dict[str, Any]:
    start = time.perf_counter()
    results = _load_model(weights, threads).predict(
        source, conf=conf, device=device, save=True, stream=True, project="peer", **settings
    )
    boxes = sum(len(_get_boxes(result)) for result in results)
    return _format_result(time.perf_counter() - start, f"{boxes} boxes, ")


def time_single_image(
    weights: str, source: str, conf: float, device: str, threads: int, **settings: Any
) -> dict[str, Any]:
    model = _load_model(weights, threads)
    return _format_result(
        **measure_single_image_latency(
            lambda image: model.predict(image, conf=conf, device=device, verbose=False, **settings), source
        )
    )


def time_validation(
    weights: str, small_data: str, data: str, conf: float, device: str, threads: int, **settings: Any
) -> dict[str, Any]:
    def validate(dataset: str) -> None:
        _load_model(weights, threads).val(
            data=dataset, conf=conf, device=device, imgsz=640, plots=False, project="peer", **settings
        )

    return _format_result(measure_slope(validate, small_data, data))


def time_training(cfg: str, data: str, imgsz: int, device: str, threads: int) -> dict[str, Any]:
    """An epoch after the first, which also sets up each shape."""
    model, timestamps = _load_model(cfg, threads), []

    def record_time(_: object) -> None:
        timestamps.append(time.perf_counter())
        if len(timestamps) == 2 * (1 + count_timed_epochs(device)):
            raise StopIteration

    model.add_callback("on_train_epoch_start", record_time)
    model.add_callback("on_train_epoch_end", record_time)
    with contextlib.suppress(StopIteration):
        model.train(data=data, imgsz=imgsz, batch=16, cache=True, val=False, plots=False, device=device, project="peer")
    durations = [end - start for start, end in zip(timestamps[::2], timestamps[1::2], strict=True)]
    return _format_result(statistics.median(durations[1:]))
