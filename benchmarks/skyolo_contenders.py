"""skyolo's contenders. Each times its work, model loading included, but not its imports."""

import contextlib
import statistics
import time
from pathlib import Path
from typing import Any, cast

import torch

import skyolo.api
from benchmarks.scenes import format_scene_score
from benchmarks.timing import count_timed_epochs, measure_list_time, measure_single_image_latency, measure_slope
from benchmarks.untrained import calibrate_batch_norms, compute_thresholds, list_sample_files
from models.checkpoints.checkpoint import Checkpoint
from models.checkpoints.info import ModelInfo
from models.heads.anchor import AnchorHead
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo.cli.main import configure_process
from skyolo.training.trainer import Trainer
from utils.core.choices import BoxType
from utils.datasets.config import load_dataset


def prepare_model(cfg: str, data: str, source: str, weights: str) -> dict[str, Any]:
    names = load_dataset(data).names
    torch.manual_seed(0)
    box_type: BoxType = "oriented" if "-obb" in cfg else "horizontal"
    network = DetectionModel(load_spec(cfg.replace("-obb", "")).with_values(nc=len(names), box_type=box_type))
    for predictor in network.head.find_predictors():  # as in a trained model, objectness decides which boxes pass
        bias = torch.as_tensor(predictor.bias).data.view(cast(AnchorHead, network.head).anchor_count, -1)
        if bias.shape[1] > 1 and bias.mean() < -1:
            bias[:, -len(names) :] = 5
    calibrate_batch_norms(network, source)
    Checkpoint(network.spec, network.state_dict(), ModelInfo(names=names, box_type=box_type)).save(Path(weights))
    results = skyolo.Detector(weights, conf_thres=0)(list_sample_files(source))
    return compute_thresholds([result.scores.tolist() for result in results])


def export_model(**options: Any) -> dict[str, Any]:
    return {"path": str(skyolo.export(**options)[0])}


def time_single_image(weights: str, source: str, conf: float, device: str) -> dict[str, Any]:
    return measure_single_image_latency(skyolo.Detector(weights, conf_thres=conf, device=device), source)


def time_image_list(weights: str, source: str, conf: float, device: str) -> dict[str, Any]:
    return measure_list_time(skyolo.Detector(weights, conf_thres=conf, device=device), source)


def time_validation(small_data: str, data: str, **options: Any) -> dict[str, Any]:
    configure_process()  # as val.py does
    return {
        "seconds": measure_slope(lambda path: skyolo.validate(data=path, noplots=True, **options), small_data, data)
    }


def time_training(**options: Any) -> dict[str, Any]:
    """An epoch after the first, which also sets up each shape."""
    configure_process()  # as train.py does
    train_epoch, durations = Trainer._train_epoch, []

    def time_epoch(self: Trainer, epoch: int, directory: Path) -> dict[str, float]:
        start = time.perf_counter()
        losses = train_epoch(self, epoch, directory)
        durations.append(time.perf_counter() - start)
        if epoch == count_timed_epochs(options["device"]):
            raise StopIteration
        return losses

    Trainer._train_epoch = time_epoch  # type: ignore[method-assign]
    with contextlib.suppress(StopIteration):
        skyolo.train(**options, weights="", batch_size=16, cache="ram", noval=True, noplots=True)
    return {"seconds": statistics.median(durations[1:])}


def time_scene(weights: str, source: str, truth: str, **options: Any) -> dict[str, Any]:
    configure_process()  # as detect.py does
    start = time.perf_counter()
    (result,) = skyolo.Detector(weights, **options)(source)
    return {"seconds": time.perf_counter() - start, "note": format_scene_score(result.instances, truth)}
