"""What a model costs: its parameters, operations, file size and latency."""

from pathlib import Path
from typing import NamedTuple

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.releases import find_weights
from models.flops import count_gflops, count_parameters
from skyolo.exporting.verify import generate_sample_images, measure_latency
from skyolo.inference.backends import is_export, load_backend
from skyolo.options.inference import InferenceOptions
from utils.transforms.image import round_up


class ModelCost(NamedTuple):
    """None is unknown."""

    parameter_count: int | None = None
    """Of a checkpoint, as is `gflops`."""
    gflops: float | None = None
    megabytes: float | None = None
    milliseconds: float | None = None
    """The network's latency for one square image."""
    imgsz: int | None = None
    runtime: str = ""
    """The device and the precision of `milliseconds`."""


def measure_cost(weights: Path, imgsz: int | None, device: str, precision: str = "auto") -> ModelCost:
    """Measure a checkpoint or an export at size `imgsz`, or else at its own. An export keeps its own precision."""
    path = find_weights(weights)
    options = InferenceOptions(weights=(str(path),), device=device, precision="auto" if is_export(path) else precision)
    backend = load_backend(options)
    imgsz = round_up(imgsz or backend.info.imgsz, backend.info.stride)
    pixels = generate_sample_images(1, backend.fixed_size or (imgsz, imgsz), backend.info.channels)
    files = [file for file in path.iterdir() if file.is_file()] if path.is_dir() else [path]
    cost = ModelCost(
        megabytes=sum(file.stat().st_size for file in files) / 1e6,
        milliseconds=measure_latency(backend, pixels),
        imgsz=imgsz,
        runtime=f"{'CPU' if backend.on_cpu else 'GPU'}, {'as exported' if is_export(path) else backend.precision}",
    )
    if is_export(path):
        return cost
    network = load_checkpoint(path).build_model()
    return cost._replace(parameter_count=count_parameters(network), gflops=count_gflops(network, imgsz))
