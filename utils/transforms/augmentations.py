"""Sampling the parameters and labels of a batch of augmented training samples. No pixel is read here.

The order of the random draws is part of a run's reproducibility: changing it changes the data of a resumed run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator

from utils.core.types import Array, Size
from utils.structures.labels import Labels
from utils.transforms import matrices
from utils.transforms.config import AugmentationConfig
from utils.transforms.labels import move_labels, plan_copy_paste, warp_labels
from utils.transforms.params import MOSAIC_IMAGE_COUNT, AugmentationParams, ColorGains, Placement, WarpSpec

MIXUP_CONCENTRATION = 32  # both parameters of the beta distribution, so the weights are near 0.5
PARTNER_COUNT = MOSAIC_IMAGE_COUNT - 1


class LabeledImages(Protocol):
    """What the sampler needs to know of a dataset."""

    sizes: list[Size]
    """Each image's size at network scale."""

    def get_labels(self, index: int) -> Labels:
        """Return an image's labels at network scale."""


class BatchSizes(NamedTuple):
    """The image sizes that all samples of a batch share, in pixels."""

    frame_size: Size
    """The size for which a sample is laid out."""
    output_size: Size
    """The size of the network's input. It differs from `frame_size` in multi-scale training."""


class SampleRequest(NamedTuple):
    """What determines one sample."""

    image_index: int
    """An image that the sample contains."""
    partner_indices: Array
    """The images that mosaic and mixup may add."""
    rng: Generator


class AugmentedBatch(NamedTuple):
    """The parameters that render each sample of a batch, and the labels of all samples."""

    params: list[AugmentationParams]
    labels: Labels
    """In the pixels of the network's input, ordered by sample."""
    sample_indices: Array
    """(n,) each label's sample."""


class _Canvas(NamedTuple):
    """The random choices for one image or one mosaic."""

    size: Size
    placements: list[Placement]
    is_copied: Array
    """For each label of the placed images, whether copy-paste tries to copy it."""
    to_frame: Array
    """3 x 3, from canvas pixels to frame pixels."""
    scale_factor: float
    """The scaling that `to_frame` contains."""


class _Sample(NamedTuple):
    """The random choices for one sample."""

    canvases: list[_Canvas]
    frame_to_output: Array
    mixup_weight: float
    color_gains: ColorGains


@dataclass(frozen=True)
class AugmentationSampler:
    """Draws augmented samples of `images`. A mosaic's canvas is twice `imgsz` pixels wide and high."""

    images: LabeledImages
    config: AugmentationConfig
    imgsz: int

    def draw_batch(self, requests: Sequence[SampleRequest], sizes: BatchSizes) -> AugmentedBatch:
        """Draw a sample for each of `requests`, then transform the labels of all samples together, which is faster."""
        resize = matrices.build_scaling(*np.divide(sizes.output_size, sizes.frame_size))
        samples = [self._draw_sample(request, sizes.frame_size, resize) for request in requests]
        canvases = [canvas for sample in samples for canvas in sample.canvases]

        labels, canvas_indices = self._gather_labels(canvases)
        labels, canvas_indices, outlines_by_canvas = self._paste_copies(labels, canvas_indices, canvases)
        labels, kept_indices = warp_labels(
            labels,
            np.array([canvas.size for canvas in canvases])[canvas_indices],
            np.array([canvas.to_frame for canvas in canvases])[canvas_indices],
            np.array([canvas.scale_factor for canvas in canvases])[canvas_indices],
            sizes.frame_size,
        )
        sample_by_canvas = np.repeat(np.arange(len(samples)), [len(sample.canvases) for sample in samples])
        sample_indices = sample_by_canvas[canvas_indices[kept_indices]]
        labels = move_labels(labels, np.array([sample.frame_to_output for sample in samples])[sample_indices])

        params, outlines = [], iter(outlines_by_canvas)
        for sample in samples:
            warps = [
                WarpSpec(canvas.size, canvas.placements, next(outlines), sample.frame_to_output @ canvas.to_frame)
                for canvas in sample.canvases
            ]
            params.append(AugmentationParams(warps, sample.mixup_weight, sample.color_gains))
        return AugmentedBatch(params, labels, sample_indices)

    # Labels

    def _gather_labels(self, canvases: list[_Canvas]) -> tuple[Labels, Array]:
        """Return the labels of all placed images in canvas pixels, and the (n,) index of each one's canvas."""
        placements = [placement for canvas in canvases for placement in canvas.placements]
        parts = [self.images.get_labels(placement.image_index) for placement in placements]
        offsets = np.repeat([placement.window[:2] for placement in placements], [len(part) for part in parts], 0)
        labels = Labels.concatenate(parts)
        labels = replace(labels, boxes=labels.boxes.translate(offsets), corners=labels.corners + offsets[:, None])
        return labels, np.repeat(np.arange(len(canvases)), [len(canvas.is_copied) for canvas in canvases])

    def _paste_copies(
        self, labels: Labels, canvas_indices: Array, canvases: list[_Canvas]
    ) -> tuple[Labels, Array, list[Array]]:
        """Return `labels` and `canvas_indices` with copy-paste's copies, and each canvas's outlines to copy."""
        is_selected = np.concatenate([canvas.is_copied for canvas in canvases])
        if not is_selected.any():
            return labels, canvas_indices, [np.zeros((0, 4, 2))] * len(canvases)
        source_indices, copies = plan_copy_paste(labels, is_selected, canvas_indices, (2 * self.imgsz, 2 * self.imgsz))
        outlines, copy_canvas_indices = labels.corners[source_indices], canvas_indices[source_indices]
        outlines_by_canvas = [outlines[copy_canvas_indices == index] for index in range(len(canvases))]
        canvas_indices = np.concatenate([canvas_indices, copy_canvas_indices])
        order = canvas_indices.argsort(kind="stable")
        return Labels.concatenate([labels, copies])[order], canvas_indices[order], outlines_by_canvas

    # Random draws

    def _draw_sample(self, request: SampleRequest, frame_size: Size, resize: Array) -> _Sample:
        """`resize` is the matrix from the frame's size to the output's."""
        config, (index, partner_indices, rng) = self.config, request
        is_mosaic = rng.random() < config.mosaic
        is_mixup = is_mosaic and rng.random() < config.mixup
        mixup_weight = 1 - rng.beta(MIXUP_CONCENTRATION, MIXUP_CONCENTRATION) if is_mixup else 0.0
        frame_to_output = resize @ self._draw_flips(frame_size, rng)
        mixup_index = int(partner_indices[rng.integers(len(partner_indices))])

        canvases = []
        for main_index in [index, mixup_index] if is_mixup else [index]:
            image_indices = [main_index]
            if is_mosaic:
                image_indices += partner_indices[rng.integers(len(partner_indices), size=PARTNER_COUNT)].tolist()
                rng.shuffle(image_indices)
            canvases.append(self._draw_canvas(image_indices, frame_size, rng))

        hue, saturation_change, value_change = _draw_offsets(rng, config.hsv_h, config.hsv_s, config.hsv_v)
        color_gains = ColorGains(hue, 1 + saturation_change, 1 + value_change)
        return _Sample(canvases, frame_to_output, mixup_weight, color_gains)

    def _draw_canvas(self, image_indices: list[int], frame_size: Size, rng: Generator) -> _Canvas:
        """Lay out one image or a mosaic."""
        is_mosaic = len(image_indices) > 1
        mosaic_center = rng.integers(self.imgsz // 2, self.imgsz * 3 // 2, 2).tolist()
        if is_mosaic:
            size = 2 * self.imgsz, 2 * self.imgsz
            placements = self._arrange_mosaic(image_indices, mosaic_center)
        else:
            size = frame_size
            placements = [self._center_image(image_indices[0], size)]
        is_copied = np.zeros(sum(len(self.images.get_labels(index)) for index in image_indices), bool)
        if is_mosaic and self.config.copy_paste:
            is_copied = rng.random(len(is_copied)) < self.config.copy_paste
        return _Canvas(size, placements, is_copied, *self._draw_matrix(size, frame_size, rng))

    def _arrange_mosaic(self, image_indices: list[int], center: list[int]) -> list[Placement]:
        center_x, center_y = center
        placements = []
        for quadrant, index in enumerate(image_indices):
            width, height = self.images.sizes[index]
            is_below, is_right = divmod(quadrant, 2)
            left = center_x if is_right else center_x - width
            top = center_y if is_below else center_y - height
            placements.append(Placement(index, (left, top, left + width, top + height)))
        return placements

    def _center_image(self, index: int, canvas_size: Size) -> Placement:
        width, height = self.images.sizes[index]
        left, top = (canvas_size[0] - width) // 2, (canvas_size[1] - height) // 2
        return Placement(index, (left, top, left + width, top + height))

    def _draw_matrix(self, canvas_size: Size, frame_size: Size, rng: Generator) -> tuple[Array, float]:
        """Return a random matrix from canvas pixels to frame pixels, and the scale factor that it contains."""
        config = self.config
        perspective = matrices.build_perspective(*_draw_offsets(rng, config.perspective, config.perspective))
        degrees, scale_change = _draw_offsets(rng, config.degrees, config.scale)
        rotation = matrices.build_rotation(degrees, 1 + scale_change)
        shear = matrices.build_shear(*_draw_offsets(rng, config.shear, config.shear))
        x_shift, y_shift = _draw_offsets(rng, config.translate, config.translate)
        to_origin = matrices.build_translation(-canvas_size[0] / 2, -canvas_size[1] / 2)
        to_center = matrices.build_translation((0.5 + x_shift) * frame_size[0], (0.5 + y_shift) * frame_size[1])
        return to_center @ shear @ rotation @ perspective @ to_origin, 1 + scale_change

    def _draw_flips(self, frame_size: Size, rng: Generator) -> Array:
        config = self.config
        horizontal, vertical, diagonal = (rng.random() < p for p in (config.fliplr, config.flipud, config.transpose))
        matrix = matrices.build_flip(frame_size, horizontal, vertical)
        is_square = frame_size[0] == frame_size[1]
        return matrix[[1, 0, 2]] if diagonal and is_square else matrix  # swapping the rows swaps x and y


def _draw_offsets(rng: Generator, *limits: float) -> list[float]:
    """Return a uniform number from -limit to limit for each of `limits`. It is faster than `rng.uniform`."""
    return [(2 * rng.random() - 1) * limit for limit in limits]
