"""detect.py: check the options, build the pipeline, the output writer and the journal, and run them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from skyolo.inference.backends import is_export, load_backend
from skyolo.inference.detection.dependencies import (
    build_header,
    compute_files_checksum,
    has_same_dependencies,
    list_weights_files,
)
from skyolo.inference.detection.extension import RunContext
from skyolo.inference.detection.journal import JOURNAL_NAME, Journal, read_header
from skyolo.inference.detection.map_setup import MapSetup
from skyolo.inference.detection.media_extensions import build_media_extensions, check_media_flags
from skyolo.inference.detection.outputs import OutputWriter
from skyolo.inference.detection.runner import DetectionRunner
from skyolo.inference.inputs import is_video, list_input_files
from skyolo.inference.pipeline import Pipeline
from skyolo.jobs import (
    find_latest_run,
    get_project_directory,
    initialize_job,
    merge_resumed_options,
    open_run_directory,
    report_out_of_memory,
)
from skyolo.options.common import LATEST_RUN
from skyolo.options.detect import DetectOptions
from utils.core.console import log
from utils.core.errors import SkyoloError, format_list, import_optional

CHANGEABLE_ON_RESUME = ("device", "precision", "workers", "batch_size", "scheduler")


def detect(**kwargs: Any) -> Path:
    """Run detect.py, with its flags as keywords, and return the run directory."""
    options = DetectOptions.from_values(kwargs)
    initialize_job(options)
    resume_directory, previous_header = None, None
    if options.resume:
        resume_directory = _find_resume_directory(options)
        previous_header = read_header(resume_directory)
        options = _restore_options(options, kwargs, previous_header)
    _check_flags(options)
    files = _list_files(options)
    check_media_flags(options, files)
    weights_files = list_weights_files(options.weights[0])
    weights_checksum = compute_files_checksum(weights_files)
    named_paths = filter(None, (options.source, options.data, options.aoi, options.zones))
    protected_paths = [*files, *weights_files, *map(Path, named_paths)]
    with report_out_of_memory("--batch-size, --imgsz or --tile"), _open_pipeline(options, weights_checksum) as pipeline:
        class_names = _load_class_names(pipeline.backend.info.names, options.data)
        map_setup = MapSetup(options, files, pipeline)
        inputs = map_setup.inputs
        header = build_header(options, weights_checksum, class_names, map_setup.dependencies)
        header["precision"] = pipeline.precision
        reuse_results = previous_header is not None and has_same_dependencies(previous_header, header)
        with open_run_directory(options, "detect", protected_paths, resume_directory) as directory:
            context = RunContext(options, directory, pipeline, class_names, inputs)
            writer = OutputWriter(context, [*map_setup.build_extensions(context), *build_media_extensions(context)])
            journal = Journal(directory, inputs, reuse_results, writer.csv_header)
            if options.resume:
                log.info(f"Resuming {directory}: {len(inputs) - len(journal.pending_inputs)} input(s) are done.")
            if options.resume or options.exist_ok:
                writer.prepare_overwrite(journal.pending_inputs)
            journal.start_run(header)
            runner = DetectionRunner(pipeline, writer, journal, map_setup, options.vid_stride)
            failed_files = runner.run_pending_inputs()
    if options.update:
        _strip_checkpoint(Path(options.weights[0]).expanduser())
    if failed_files:
        raise SkyoloError(
            f"{len(failed_files)} of {len(inputs)} input(s) failed, and have no results: {format_list(failed_files)}"
        )
    return directory


def _find_resume_directory(options: DetectOptions) -> Path:
    if options.resume == LATEST_RUN:
        return find_latest_run(options, "detect", JOURNAL_NAME).parent
    return Path(str(options.resume)).expanduser()


def _restore_options(options: DetectOptions, explicit_names: Collection[str], header: dict[str, Any]) -> DetectOptions:
    # A saved run never makes skyolo connect to a cluster: --scheduler must be given each time.
    saved_options = header["options"] | {"scheduler": None}
    is_automatic = saved_options.get("precision", "auto") == "auto" and not saved_options.get("half")
    if is_automatic and not {"device", "scheduler"} & set(explicit_names):  # other hardware may not support the choice
        saved_options["precision"] = header.get("precision", "fp32")  # the first release always used fp32
    return merge_resumed_options(options, explicit_names, saved_options, CHANGEABLE_ON_RESUME)


def _check_flags(options: DetectOptions) -> None:
    if (options.visualize or options.update) and is_export(Path(options.weights[0])):
        raise SkyoloError("--visualize and --update need a checkpoint, not an export.")
    if options.save_gpkg or options.merge:
        import_optional("pyogrio", "gis")


def _list_files(options: DetectOptions) -> list[Path]:
    files = list_input_files(str(options.source), excluded_directories=[get_project_directory(options, "detect")])
    if options.save_gpkg and all(map(is_video, files)):
        raise SkyoloError(f"--save-gpkg applies to images and rasters, but --source {options.source} has only videos.")
    if (options.aoi or options.zones or options.merge) and (video := next(filter(is_video, files), None)):
        raise SkyoloError(f"--aoi, --zones and --merge apply to georeferenced images, but {video} is a video.")
    return files


@contextmanager
def _open_pipeline(options: DetectOptions, weights_checksum: str) -> Iterator[Pipeline]:
    if options.filters_objects:  # `ObjectFilter` applies the limit to the objects that remain
        options = replace(options, max_det=None)
    if not options.scheduler:
        yield Pipeline(load_backend(options), options)
        return
    from skyolo.inference.detection.cluster import ClusterPipeline, connect_cluster

    # The device options apply to the workers. The client runs only the scale probe.
    backend = load_backend(replace(options, device="cpu", precision="fp32", half=False, tensorrt=False))
    with connect_cluster(options.scheduler) as cluster:
        if options.precision == "auto" and not options.half:
            is_checkpoint = not is_export(Path(options.weights[0]))
            options = replace(options, precision=cluster.resolve_precision(options.device) if is_checkpoint else "fp32")
        yield ClusterPipeline(backend, options, cluster, weights_checksum)


def _load_class_names(weights_names: tuple[str, ...], data: str | None) -> tuple[str, ...]:
    if not data:
        return weights_names
    from skyolo.inference.detection.class_names import map_class_names  # imports every label format

    return map_class_names(weights_names, data)


def _strip_checkpoint(weights: Path) -> None:
    from models.checkpoints.checkpoint import load_checkpoint

    if weights.is_file() and (checkpoint := load_checkpoint(weights)).training:
        replace(checkpoint, training=None).save(weights.resolve())
        log.info(f"Stripped {weights}, which can no longer be resumed.")
