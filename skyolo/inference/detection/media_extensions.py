"""Choosing the extensions for --track, --heatmap and --save-dataset."""

from collections.abc import Sequence
from pathlib import Path

from skyolo.inference.backends import is_export
from skyolo.inference.detection.extension import Extension, RunContext
from skyolo.inference.detection.pre_labels import PreLabelWriter
from skyolo.inference.detection.tracks import TrackWriter
from skyolo.inference.inputs import is_video
from skyolo.options.detect import DetectOptions
from utils.core.console import log
from utils.core.errors import SkyoloError, import_optional


def check_media_flags(options: DetectOptions, files: Sequence[Path]) -> None:
    """Refuse flags that do not apply to the input `files` or the weights. No run directory exists yet."""
    video_count = sum(map(is_video, files))
    image_count = len(files) - video_count
    if options.track:
        if not video_count:
            raise SkyoloError(f"--track applies to videos, but --source {options.source} has only images.")
        import_optional("norfair", "track")
        if image_count:
            log.warning(f"--track applies to videos, and not to the {image_count:,} image(s).")
    if options.heatmap_layer is not None and not options.heatmap:
        raise SkyoloError("--heatmap-layer chooses the layer that --heatmap shows. Give that too.")
    if options.heatmap:
        if not image_count:
            raise SkyoloError(f"--heatmap applies to images, but --source {options.source} has only videos.")
        if is_export(Path(options.weights[0])):
            raise SkyoloError("--heatmap needs gradients, and so a checkpoint, not an export.")
        from skyolo.inference.detection.heatmaps import check_heatmap_layer  # imports PyTorch

        check_heatmap_layer(options)
        if video_count:
            log.warning(f"--heatmap applies to images, and not to the {video_count:,} video(s).")


def build_media_extensions(context: RunContext) -> list[Extension]:
    """Return the extensions that the options select, in the order in which they see each image."""
    extensions: list[Extension] = []
    if context.options.track:
        extensions.append(TrackWriter(context))
    if context.options.save_dataset:
        extensions.append(PreLabelWriter(context))
    if context.options.heatmap:
        from skyolo.inference.detection.heatmaps import HeatmapWriter

        extensions.append(HeatmapWriter(context))
    return extensions
