"""--heatmap: where a layer's activations raise the confidence of the detections.

The map is LayerCAM (Jiang et al., 2021). Grad-CAM averages each channel's gradient over the image, which suits a
classifier; LayerCAM keeps its position, so it separates small objects, and its values compare across a scene's tiles.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.releases import find_weights
from models.heads.base import BOX_OUTPUT_COUNT
from models.yolo import DetectionModel
from skyolo.inference.backends.base import to_float_input
from skyolo.inference.detection.extension import DetectedImage, Extension, RunContext
from skyolo.inference.inputs import is_video
from skyolo.inference.tiles import read_tile
from skyolo.inference.tiling import TilePlan, TilePlanner
from skyolo.options.detect import DetectOptions
from utils.core.devices import select_device
from utils.core.errors import SkyoloError
from utils.core.types import Array, Size
from utils.io.files import deduplicate_names
from utils.structures.boxes import Boxes
from utils.structures.instances import Instances
from utils.transforms.image import paste_image, resize_image, scale_size, to_rgb
from utils.visualization.drawing import OVERVIEW_LENGTH, save_image

LOGIT_EPSILON = 1e-6
BLUR_SIGMA = 0.7  # cells of the layer
HEATMAP_OPACITY = 0.5


def check_heatmap_layer(options: DetectOptions) -> None:
    """Refuse a --heatmap-layer that is not a row before the model's head."""
    head_index = len(load_checkpoint(find_weights(options.weights[0])).spec.rows) - 1
    if (options.heatmap_layer or 0) >= head_index:
        raise SkyoloError(
            f"--heatmap-layer {options.heatmap_layer}: this model's rows before its head are 0 to {head_index - 1}. "
            "`skyolo info --weights FILE` lists them."
        )


class ActivationMapper:
    """Maps the row `layer_index` of `network`, or the head's inputs, for boxes of `class_ids` above `confidence`."""

    def __init__(
        self, network: DetectionModel, layer_index: int | None, class_ids: Sequence[int] | None, confidence: float
    ) -> None:
        self._network = network.eval().requires_grad_(False)
        self._layer_index, self._confidence = layer_index, confidence
        self._class_columns = [BOX_OUTPUT_COUNT + class_id for class_id in class_ids or range(network.head.nc)]

    @torch.enable_grad()
    def compute_map(self, pixels: Array) -> Array:
        """Return the (height, width) float32 map, from 0 up, of (height, width, channels) uint8 `pixels`."""
        device = next(self._network.parameters()).device
        activations, features = self._run_network(torch.from_numpy(to_float_input(pixels[None])).to(device))
        rows = self._network.head.decode(self._network.head(features))[0]
        scores = rows[:, BOX_OUTPUT_COUNT - 1] * rows[:, self._class_columns].amax(1)
        if not scores.requires_grad:
            raise SkyoloError(f"--heatmap-layer {self._layer_index}: the head does not depend on that row.")
        scores = scores[scores > self._confidence]
        # The gradient of a probability vanishes as it nears 1, which would hide the surest objects; a logit's does not.
        target = (scores.detach() * scores.logit(LOGIT_EPSILON)).sum()
        gradients = torch.autograd.grad(target, activations, materialize_grads=True)
        heatmap = np.zeros(pixels.shape[:2], np.float32)
        for activation, gradient in zip(activations, gradients, strict=True):
            cells = (gradient.relu() * activation.detach())[0].sum(0).relu().cpu().numpy()
            cells = cv2.GaussianBlur(cells, (0, 0), BLUR_SIGMA, borderType=cv2.BORDER_CONSTANT)
            heatmap += cv2.resize(cells, heatmap.shape[::-1], interpolation=cv2.INTER_CUBIC).clip(0)
        return heatmap

    def _run_network(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the activations to map, at which the autograd graph starts, and the head's inputs."""
        if self._layer_index is None:
            activations = [level.detach().requires_grad_() for level in self._network.extract_features(images)]
            return activations, [level.clone() for level in activations]
        activations = []

        def capture_output(module: object, inputs: object, output: object) -> Tensor:
            if not isinstance(output, Tensor) or output.ndim != 4:
                raise SkyoloError(f"--heatmap-layer {self._layer_index}: that row's output is not a feature map.")
            activations.append(output.detach().requires_grad_())
            return activations[0].clone()  # the next layer may work in place

        with self._network.model[self._layer_index].register_forward_hook(capture_output):
            return activations, self._network.extract_features(images)


class HeatmapWriter(Extension):
    """Writes <name>_heatmap.jpg for each image, with its own fp32 copy of the network."""

    def __init__(self, context: RunContext) -> None:
        options, postprocessor = context.options, context.pipeline.postprocessor
        network = load_checkpoint(find_weights(options.weights[0])).build_model()
        network.to(select_device("cpu" if options.scheduler else options.device))
        self._mapper = ActivationMapper(network, options.heatmap_layer, postprocessor.classes, postprocessor.confidence)
        self._planner = context.pipeline.planner
        names = list(context.inputs)
        stems = deduplicate_names(names + [f"{name}_heatmap" for name in names])[len(names) :]
        self._paths = {name: context.directory / f"{stem}.jpg" for name, stem in zip(names, stems, strict=True)}

    def list_input_outputs(self, name: str, file: Path) -> Iterable[Path]:
        return [] if is_video(file) else [self._paths[name]]

    def process_image(self, image: DetectedImage) -> None:
        if is_video(image.file):
            return
        reader = image.plan.reader
        size = scale_size(reader.size, min(OVERVIEW_LENGTH / max(reader.size), 1))
        pixels = draw_heatmap(self._mapper, self._planner, image.plan, image.detections, size)
        save_image(self._paths[image.input_name], pixels)


def draw_heatmap(
    mapper: ActivationMapper, planner: TilePlanner, plan: TilePlan, detections: Instances, size: Size
) -> Array:
    """Return the input of `plan` as RGB pixels of `size`, tinted by its map."""
    heatmap = _compute_heatmap(mapper, planner, plan, detections, size)
    return _overlay_heatmap(plan.reader.read(plan.reader.full_window, size), heatmap)


def _compute_heatmap(
    mapper: ActivationMapper, planner: TilePlanner, plan: TilePlan, detections: Instances, size: Size
) -> Array:
    """Return the (height, width) map of a whole input at `size`. Each tile with a detection fills its core."""
    heatmap = np.zeros((size[1], size[0], 1), np.float32)
    output_scale = np.divide(size, plan.reader.size)
    cores = plan.grid.cores.clip(Boxes.from_size(plan.reader.size))
    for index in plan.tile_indices:
        core = cores[[index]]
        if not detections.boxes.bounding_boxes.compute_intersection(Boxes(plan.grid[index])).any():
            continue
        tile = read_tile(planner, plan, index)
        left, top, right, bottom = _round_window(core.scale(output_scale))
        if tile.pixels is not None and right > left and bottom > top:
            x0, y0, x1, y1 = _round_window(core.scale(tile.scale).translate(tile.offset))
            core_map = mapper.compute_map(tile.pixels)[y0 : max(y1, y0 + 1), x0 : max(x1, x0 + 1), None]
            paste_image(heatmap, resize_image(core_map, (right - left, bottom - top)), left, top)
    return heatmap[..., 0]


def _round_window(box: Boxes) -> list[int]:
    return box.array[0].round().clip(0).astype(int).tolist()


def _overlay_heatmap(pixels: Array, heatmap: Array) -> Array:
    """Return RGB `pixels` tinted from blue, where `heatmap` is 0, to red at its maximum."""
    levels = np.sqrt(heatmap / (heatmap.max() or 1))  # the root keeps faint objects visible beside a strong one
    colors = cv2.cvtColor(cv2.applyColorMap((255 * levels).astype(np.uint8), cv2.COLORMAP_JET), cv2.COLOR_BGR2RGB)
    return cv2.addWeighted(to_rgb(pixels), 1 - HEATMAP_OPACITY, colors, HEATMAP_OPACITY, 0)
