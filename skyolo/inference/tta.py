"""Test-time augmentation (--augment): pool the candidates of smaller and mirrored copies of each image."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skyolo.inference.backends.base import Backend
from skyolo.inference.letterbox import letterbox_image, round_up_size
from skyolo.inference.postprocess import PostProcessor
from skyolo.inference.timing import StageTimer
from utils.core.types import Array
from utils.structures.instances import Instances
from utils.transforms.image import resize_image, scale_size


class Augmentation(NamedTuple):
    """One extra pass: a scale factor, and whether left and right are swapped."""

    scale: float
    is_mirrored: bool


AUGMENTATIONS = (Augmentation(0.83, is_mirrored=True), Augmentation(0.67, is_mirrored=False))


def detect_augmented(
    backend: Backend, pixels: Array, postprocessor: PostProcessor, stream_count: int, timer: StageTimer
) -> list[Instances]:
    """Do as `Backend.detect_objects`, with one NMS over the candidates of the original and of each augmentation."""
    without_nms = replace(postprocessor, skips_nms=True)
    candidates_by_pass = [backend.detect_objects(pixels, without_nms, stream_count, timer)]
    for augmentation in AUGMENTATIONS:
        with timer.measure_stage("network"):
            batch, inverse_matrix = _augment_batch(pixels, augmentation, backend)
        candidates = backend.detect_objects(batch, without_nms, stream_count, timer)
        candidates_by_pass.append([part.with_boxes(part.boxes.transform(inverse_matrix)) for part in candidates])
    with timer.measure_stage("suppress"):
        candidates_by_image = zip(*candidates_by_pass, strict=True)
        return [postprocessor.select_detections(Instances.concatenate(parts)) for parts in candidates_by_image]


def _augment_batch(pixels: Array, augmentation: Augmentation, backend: Backend) -> tuple[Array, Array]:
    """Return the augmented batch, and the 3 x 3 matrix that maps its points back to those of `pixels`."""
    _, height, width, _ = pixels.shape
    size = scale_size((width, height), augmentation.scale)
    images = [resize_image(image, size) for image in pixels]
    inverse_matrix = np.diag([width / size[0], height / size[1], 1])
    if augmentation.is_mirrored:
        images = [np.fliplr(image) for image in images]
        inverse_matrix = np.array([[-1, 0, width], [0, 1, 0], [0, 0, 1]]) @ inverse_matrix
    canvas_size = backend.fixed_size or round_up_size(size, backend.info.stride)
    return np.stack([letterbox_image(image, canvas_size) for image in images]), inverse_matrix
