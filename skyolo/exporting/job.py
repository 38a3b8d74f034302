"""export.py: write each requested format, and check it against the checkpoint."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.releases import find_weights
from skyolo.datasets import load_selected_dataset
from skyolo.evaluation.job import Validation
from skyolo.exporting.calibration import load_calibration_batches
from skyolo.exporting.formats import FORMATS, Exporter
from skyolo.exporting.verify import ReferenceBackend, generate_sample_images, measure_difference, measure_latency
from skyolo.inference.backends import load_backend
from skyolo.inference.backends.base import Backend, to_float_input
from skyolo.inference.letterbox import parse_imgsz
from skyolo.jobs import initialize_job, report_out_of_memory
from skyolo.options.export import ExportOptions
from skyolo.options.inference import InferenceOptions
from skyolo.options.val import ValOptions
from utils.core.console import log, print_result
from utils.core.devices import select_device
from utils.core.errors import SkyoloError, get_first_line
from utils.core.types import Array
from utils.datasets.config import Dataset
from utils.io.guard import check_overwrite
from utils.io.provenance import OPENVINO_SUFFIXES
from utils.io.staging import check_directory_overwrite, stage_output
from utils.transforms.image import round_up


def export(**kwargs: Any) -> list[Path]:
    """Export a checkpoint. `kwargs` are export.py's flags. Returns the path of each export, in `include`'s order."""
    options = ExportOptions.from_values(kwargs)
    initialize_job(options)
    with report_out_of_memory("--batch-size or --imgsz"):
        job = ExportJob(options)
        return [job.write_format(format_name) for format_name in options.include]


def _choose_output_path(options: ExportOptions, weights_path: Path, format_name: str) -> Path:
    """Return the export's path. Raises an error if a file there must not be overwritten."""
    # Official weights lie in the cache, where nobody would look for their exports.
    stem = weights_path.with_suffix("") if Path(options.weights).expanduser().exists() else Path(weights_path.stem)
    output_path = Path(f"{stem}{'_int8' if options.int8 else ''}{FORMATS[format_name].suffix}")
    if os.path.realpath(output_path) == os.path.realpath(weights_path):
        raise SkyoloError(f"{output_path} would overwrite the checkpoint. Give the checkpoint a name that ends in .pt.")
    if format_name == "openvino":
        check_directory_overwrite(output_path, [stem.name + suffix for suffix in OPENVINO_SUFFIXES])
    else:
        check_overwrite(output_path)
    return output_path


class ExportJob:
    """The exports of one checkpoint. Construction checks every output path, before any format is written."""

    def __init__(self, options: ExportOptions) -> None:
        self.options, device = options, select_device(options.device)
        weights_path = find_weights(options.weights)
        checkpoint = load_checkpoint(weights_path)
        self.output_paths = {name: _choose_output_path(options, weights_path, name) for name in options.include}
        size = parse_imgsz(options.imgsz, checkpoint.info)
        model, info = checkpoint.build_model(), checkpoint.info.with_imgsz(max(size))
        self.reference = ReferenceBackend(model, info, device, fixed_size=None if options.dynamic else size)
        self.dataset = load_selected_dataset(options, "export") if options.data else None
        self.sample_batches = [generate_sample_images(options.batch_size, size, info.channels)]
        if options.dynamic:  # a second batch, which differs along every dynamic axis
            other_size = size[0] + info.stride, round_up(size[1] / 2, info.stride)
            self.sample_batches.append(generate_sample_images(options.batch_size + 1, other_size, info.channels))
        calibration_batches: list[Array] = []
        if options.int8 and self.dataset:
            calibration_batches = load_calibration_batches(self.dataset, info, size, options.batch_size)
        example_input = torch.from_numpy(to_float_input(self.sample_batches[0])).to(device)
        self.exporter = Exporter(model, info, options, example_input, calibration_batches)
        if options.inplace:
            log.info("--inplace: skyolo's head gives the same output either way, so the export is the usual one.")

    def write_format(self, format_name: str) -> Path:
        """Write one export and return its path, where it appears only once it has passed its check."""
        output_path = self.output_paths[format_name]
        with stage_output(output_path) as staged_path:
            try:
                FORMATS[format_name].write(self.exporter, staged_path)
                values = {"weights": staged_path, "device": self.options.device, "precision": "fp32"}
                exported = load_backend(InferenceOptions.from_values(values))
                report = self._verify_export(exported)
            except SkyoloError as error:
                raise SkyoloError(f"{output_path} was not written: {error}") from error
            except Exception as error:  # tracers and runtimes each have their own exceptions
                raise SkyoloError(f"{output_path} was not written: {get_first_line(error)}") from error
        print_result(f"{output_path}: {report}")
        return output_path

    def _verify_export(self, exported: Backend) -> str:
        """Return a report that compares `exported` with the checkpoint. A float export must be within tolerance."""
        difference = measure_difference(self.reference, exported, self.sample_batches)
        if not self.options.int8 and not difference.is_within_tolerance("float16" if self.options.half else "float32"):
            raise SkyoloError(f"it differs from the checkpoint by {difference}.")
        latency = measure_latency(exported, self.sample_batches[0])
        reference_latency = measure_latency(self.reference, self.sample_batches[0])
        report = (
            f"differs by at most {difference}; {latency:.1f} ms an image, "
            f"against the checkpoint's {reference_latency:.1f}"
        )
        if self.dataset:
            expected, actual = self._reference_map, _compute_map(exported, self.dataset)
            report += (
                f"\n  coco mAP50-95 {actual:.4f}, against the checkpoint's {expected:.4f}: {expected - actual:.4f} lost"
            )
        return report

    @cached_property
    def _reference_map(self) -> float:
        return _compute_map(self.reference, self.dataset) if self.dataset else 0.0


def _compute_map(backend: Backend, dataset: Dataset) -> float:
    """Return the COCO mAP50-95 of `backend` on the val split."""
    options = ValOptions(protocol="coco")
    validation = Validation(backend, dataset, options)
    return validation.compute_metrics(validation.predict_split(options)[0]).map50_95 or 0.0
