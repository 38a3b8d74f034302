"""val.py: run a model over a split, score its detections, and write the results."""

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from skyolo.datasets import load_selected_dataset
from skyolo.evaluation.analysis import SplitAnalysis
from skyolo.evaluation.plots import draw_samples, plot_scores, write_size_study
from skyolo.evaluation.predict import (
    build_postprocessor,
    compute_yolov5_canvas_sizes,
    map_class_ids,
    predict_samples,
)
from skyolo.evaluation.record import RECORD_FILE, RunRecord
from skyolo.evaluation.report import Metrics
from skyolo.inference.backends import load_backend
from skyolo.inference.backends.base import Backend
from skyolo.inference.pipeline import Pipeline
from skyolo.jobs import initialize_job, open_run_directory, report_out_of_memory
from skyolo.options.val import ValOptions
from utils.core.console import log, print_result
from utils.core.errors import SkyoloError
from utils.datasets.config import SPLITS, Dataset
from utils.datasets.raster_dataset import adapt_to_classes
from utils.datasets.samples import Sample, Split
from utils.datasets.split import read_split
from utils.io.files import deduplicate_names, write_text
from utils.io.manifest import compute_checksum
from utils.io.result_files import build_output_names, format_yolo_rows, save_coco_json, save_dota_task1, save_dota_task2
from utils.metrics.scores import REPORTED_CONFIDENCE
from utils.structures.instances import Instances

STUDY_SIZES = range(256, 1537, 128)
SPEED_TASK_DEFAULTS = {"conf_thres": 0.25, "iou_thres": 0.45}  # detect.py's thresholds
MAX_CLASSES_LISTED = 50
YOLOV5_BATCH_SIZE = 32
RECORDED_OPTIONS = ("iou_thres", "max_det", "augment", "tile", "tile_scale", "gsd")


def validate(**kwargs: Any) -> Metrics | None:
    """Score weights on a dataset. Takes val.py's flags as keywords; returns None for an unlabeled split."""
    defaults = SPEED_TASK_DEFAULTS if kwargs.get("task") == "speed" else {}
    options = ValOptions.from_values(defaults | kwargs)
    initialize_job(options)
    dataset = load_selected_dataset(options, "val --weights best.pt")
    with report_out_of_memory("--batch-size, --imgsz or --tile"):
        validation = Validation(load_backend(options), dataset, options)
        input_paths = [Path(options.weights[0]), *validation.split.source_files]
        with open_run_directory(options, "val", input_paths) as directory:
            metrics = validation.run_size_study(directory) if options.task == "study" else validation.run(directory)
    log.info(f"Results are in {directory}")
    return metrics


def _has_scale_options(options: ValOptions) -> bool:
    return bool(options.tile.isdecimal() or options.tile_scale or options.gsd)


def _name_samples(samples: list[Sample]) -> list[str]:
    """Return a unique name for each sample's outputs. That of a window ends with the x and y of its origin."""
    paths = list(dict.fromkeys(sample.path for sample in samples))
    stems = dict(zip(paths, build_output_names(paths), strict=True))
    names = ["_".join(map(str, [stems[sample.path], *(sample.window or ())[:2]])) for sample in samples]
    return deduplicate_names(names)


class Validation:
    """Evaluates one backend on one split: `split`, or else the one that `options.task` names."""

    def __init__(self, backend: Backend, dataset: Dataset, options: ValOptions, split: Split | None = None) -> None:
        self.backend, self.options = backend, options
        self.protocol = options.protocol or dataset.config.protocol
        if self.protocol == "yolov5" and (options.overlap or _has_scale_options(options)):
            raise SkyoloError(
                "The yolov5 protocol takes one pass, as YOLOv5 does. Leave out --gsd and the --tile options."
            )
        if not options.single_cls:
            dataset = adapt_to_classes(dataset, backend.info.names)
        self.class_names = ("item",) if options.single_cls else dataset.names
        self.class_id_map = map_class_ids(backend.info, dataset, options.single_cls)
        self.band_config = backend.info.band_config.with_bands(options.bands)
        self.min_confidence = build_postprocessor(options, self.protocol, backend.info).confidence
        self.split = self._read_split(dataset) if split is None else split
        self.sample_names = _name_samples(self.split.samples)

    def _read_split(self, dataset: Dataset) -> Split:
        options = self.options
        name = options.task if options.task in SPLITS else "val"
        may_be_unlabeled = name == "test" and (options.save_dota or options.save_json or options.save_txt)
        return read_split(
            dataset, name, self.band_config, may_be_unlabeled, options.single_cls, self.backend.info.box_type
        ).require_usable()

    def predict_split(self, options: ValOptions) -> tuple[list[Instances], dict[str, float]]:
        """Return each image's detections in its own pixels, and each stage's mean milliseconds for one image."""
        samples = self.split.samples
        pipeline = Pipeline(self.backend, options, build_postprocessor(options, self.protocol, self.backend.info))
        canvas_sizes = None
        if self.protocol == "yolov5":
            imgsz, stride = max(pipeline.planner.imgsz), self.backend.info.stride
            canvas_sizes = compute_yolov5_canvas_sizes(samples, imgsz, stride, options.batch_size or YOLOV5_BATCH_SIZE)
        start = time.perf_counter()
        detections = predict_samples(pipeline, samples, self.class_id_map, canvas_sizes, logging.INFO)
        seconds_by_stage = {"total": time.perf_counter() - start, **pipeline.seconds}
        milliseconds = {stage: round(1000 * seconds / len(samples), 2) for stage, seconds in seconds_by_stage.items()}
        return detections, milliseconds

    def compute_metrics(self, detections: list[Instances]) -> Metrics:
        """Score each image's `detections`."""
        return SplitAnalysis(self.split, detections, self.class_names, self.protocol).build_metrics()

    def run(self, directory: Path) -> Metrics | None:
        """Predict, score, print the results and write them to `directory`. Return None for an unlabeled split."""
        options = self.options
        detections, milliseconds = self.predict_split(options)
        self._save_detections(directory, detections)
        metrics = None
        if self.split.is_labeled:
            metrics = self._analyze_detections(directory, detections)
            metrics = replace(metrics, milliseconds=milliseconds, settings=self._describe_settings(directory))
            metrics.save(directory / "metrics.json")
            print_result(metrics.format_table(per_class=options.verbose or len(self.class_names) < MAX_CLASSES_LISTED))
        stages = ", ".join(f"{stage} {duration:.1f}" for stage, duration in milliseconds.items() if stage != "total")
        print(f"Speed: {milliseconds['total']:.1f} ms an image (in parallel threads: {stages})")
        return metrics

    def _analyze_detections(self, directory: Path, detections: list[Instances]) -> Metrics:
        """Score `detections`, and write the record, the map layer and the charts to `directory`."""
        samples, class_names, band_config = self.split.samples, self.class_names, self.band_config
        analysis = SplitAnalysis(self.split, detections, class_names, self.protocol)
        data, scores = analysis.data, analysis.scores
        # The weights' threshold is what --conf-thres best applies, and it was not chosen on a test split.
        best_conf_thres = self.backend.info.best_conf_thres or scores.best_conf_thres or REPORTED_CONFIDENCE
        conf_thres = max(best_conf_thres, self.min_confidence)
        RunRecord.from_scores(scores, data, samples, self.sample_names, band_config).save(directory / RECORD_FILE)
        if any(sample.georeference for sample in samples):
            from skyolo.evaluation.error_layer import save_error_layer  # rasterio is slow to import

            save_error_layer(directory, samples, data, analysis.split_outcomes(conf_thres), class_names)
        if not self.options.noplots and self.options.task != "speed":
            from skyolo.evaluation.worst_images import list_findings, save_worst_images  # and so is Matplotlib

            plot_scores(directory, scores, data, class_names)
            draw_samples(directory, samples, detections, class_names, band_config)
            findings = list_findings(analysis.errors, conf_thres)
            save_worst_images(directory, findings, samples, self.sample_names, class_names, band_config)
        return analysis.add_error_analysis(analysis.build_metrics(), conf_thres)

    def _describe_settings(self, directory: Path) -> dict[str, Any]:
        """Return the settings that the scores depend on. Weights inside `directory` get a path relative to it."""
        options = self.options
        weights, checksum = Path(options.weights[0]).expanduser(), None
        if weights.exists():  # or else it is the name of a release
            weights = weights.resolve()
            if weights.is_relative_to(directory.resolve()):
                weights = weights.relative_to(directory.resolve())
            elif weights.is_file():
                checksum = compute_checksum(weights)
        return {
            "weights": weights.as_posix(),
            "weights_sha256": checksum,
            "imgsz": max(self.backend.fixed_size or options.imgsz or [self.backend.info.imgsz]),
            "precision": self.backend.precision,
            "conf_thres": self.min_confidence,
            **{name: getattr(options, name) for name in RECORDED_OPTIONS},
        }

    def run_size_study(self, directory: Path) -> Metrics:
        """Score and time one pass at each of STUDY_SIZES, and return the metrics with the highest mAP50."""
        if not any(len(sample.labels) for sample in self.split.samples):
            raise SkyoloError(f"--task study compares scores, and the {self.split.name} split has no labeled object.")
        metrics_by_size = {}
        for size in STUDY_SIZES:
            detections, milliseconds = self.predict_split(replace(self.options, task="val", imgsz=(size,), tile="off"))
            metrics_by_size[size] = metrics = replace(self.compute_metrics(detections), milliseconds=milliseconds)
            print(f"{size:5} px  {self.protocol} mAP50 {metrics.map50:.3f}  {milliseconds['total']:.1f} ms")
        write_size_study(directory, metrics_by_size, self.protocol)
        return max(metrics_by_size.values(), key=lambda metrics: metrics.map50 or 0)

    def _save_detections(self, directory: Path, detections: list[Instances]) -> None:
        options, samples, output_names = self.options, self.split.samples, self.sample_names
        if options.save_txt:
            for name, sample, image_detections in zip(output_names, samples, detections, strict=True):
                text = format_yolo_rows(image_detections, sample.size, options.save_conf)
                write_text(directory / "labels" / f"{name}.txt", text)
        if options.save_json:
            image_ids = [sample.image_id for sample in samples]
            are_ids_unique = len(set(image_ids)) == len(image_ids)
            path = directory / f"{Path(options.weights[0]).stem}_predictions.json"
            save_coco_json(path, detections, image_ids if are_ids_unique else output_names, self.split.category_ids)
        if options.save_dota and self.backend.info.box_type == "oriented":
            save_dota_task1(directory / "dota" / "Task1.zip", detections, output_names, self.class_names)
        elif options.save_dota:
            save_dota_task2(directory / "dota", detections, output_names, self.class_names)
