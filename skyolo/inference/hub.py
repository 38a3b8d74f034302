"""The model and results objects of torch.hub, with the members that YOLOv5's users expect."""

import copy
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.info import ModelInfo
from models.checkpoints.releases import find_weights
from models.checkpoints.transfer import transfer_weights
from models.spec import load_spec
from models.yolo import DecodedModel, DetectionModel
from skyolo.inference.backends import is_export, load_backend
from skyolo.inference.backends.base import Backend
from skyolo.inference.backends.pytorch import NetworkBackend
from skyolo.inference.detector import generate_results
from skyolo.inference.pipeline import Pipeline
from skyolo.inference.postprocess import PostProcessor
from skyolo.inference.result import Result
from skyolo.jobs import initialize_job
from skyolo.options.inference import DetectorOptions
from utils.core.console import log, print_result
from utils.core.devices import select_device
from utils.core.types import Array
from utils.io.files import create_run_directory
from utils.io.result_files import build_output_names
from utils.transforms.image import to_rgb
from utils.visualization.crops import CropWriter, crop_object
from utils.visualization.drawing import Visualizer, save_image

XYXY_COLUMNS = ("xmin", "ymin", "xmax", "ymax", "confidence", "class")
XYWH_COLUMNS = ("xcenter", "ycenter", "width", "height", "confidence", "class")


class Detections:
    """The results of one call.

    `xyxy` and `xywh` hold an (n, 6) tensor for each image: a box in pixels, its confidence and its class id. `xyxyn`
    and `xywhn` have the boxes in 0-1. `t` is the milliseconds per image of each stage, and `s` the input's shape.
    `corners` holds an (n, 4, 2) tensor for each image. For an oriented model, the others hold the boxes around those.
    """

    def __init__(
        self, results: list[Result], names: tuple[str, ...], times: tuple[float, ...], shape: tuple[int, ...]
    ) -> None:
        self._results, self._names = results, names
        self.names, self.n, self.t, self.s = dict(enumerate(names)), len(results), times, shape
        self._stems = build_output_names([result.path or Path(f"{result.reader.name}.jpg") for result in results])
        self.files = [f"{stem}.jpg" for stem in self._stems]
        self.xyxy, self.xywh, self.xyxyn, self.xywhn = [], [], [], []
        for result in results:
            boxes = result.instances.boxes.bounding_boxes
            normalized_boxes = boxes.scale(np.divide(1, result.size))
            self.xyxy.append(_build_rows(boxes.array, result))
            self.xywh.append(_build_rows(boxes.to_center_form(), result))
            self.xyxyn.append(_build_rows(normalized_boxes.array, result))
            self.xywhn.append(_build_rows(normalized_boxes.to_center_form(), result))
        self.pred = self.xyxy
        self.corners = [torch.tensor(result.corners, dtype=torch.float32) for result in results]

    @cached_property
    def ims(self) -> list[Array]:
        """Each image as (height, width, 3) RGB."""
        return [to_rgb(result.reader.read(result.reader.full_window, result.size)) for result in self._results]

    def __len__(self) -> int:
        return self.n

    def __repr__(self) -> str:
        lines = []
        for index, result in enumerate(self._results):
            counts = ", ".join(f"{count} {name}" for name, count in Counter(result.names).items())
            width, height = result.size
            lines.append(f"image {index + 1}/{self.n}: {height}x{width} {counts or '(no detections)'}")
        lines.append("Speed: {:.1f}ms pre-process, {:.1f}ms inference, {:.1f}ms NMS per image".format(*self.t))
        return "\n".join(lines)

    def print(self) -> None:
        """Print each image's class counts, and the time of each stage."""
        print_result(str(self))

    def pandas(self) -> SimpleNamespace:
        """Return `xyxy`, `xyxyn`, `xywh` and `xywhn` as lists of DataFrames, with a column of class names added."""
        import pandas as pd

        def build_table(rows: Tensor, columns: tuple[str, ...]) -> Any:
            table = pd.DataFrame(rows.double().numpy(), columns=list(columns)).astype({"class": int})
            return table.assign(name=[self._names[class_id] for class_id in table["class"]])

        return SimpleNamespace(
            xyxy=[build_table(rows, XYXY_COLUMNS) for rows in self.xyxy],
            xyxyn=[build_table(rows, XYXY_COLUMNS) for rows in self.xyxyn],
            xywh=[build_table(rows, XYWH_COLUMNS) for rows in self.xywh],
            xywhn=[build_table(rows, XYWH_COLUMNS) for rows in self.xywhn],
        )

    def tolist(self) -> list["Detections"]:
        """Return one object for each image."""
        return [Detections([result], self._names, self.t, self.s) for result in self._results]

    def _draw_images(self, labels: bool) -> list[Array]:
        visualizer = Visualizer(self._names, show_names=labels)
        return [visualizer.draw_instances(result.reader, result.instances) for result in self._results]

    def render(self, labels: bool = True) -> list[Array]:
        """Replace `ims` with drawings, and return them."""
        self.ims = self._draw_images(labels)
        return self.ims

    def show(self, labels: bool = True) -> None:
        """Open each drawing in the system's image viewer."""
        for image in self._draw_images(labels):
            Image.fromarray(image).show()

    def save(self, labels: bool = True, save_dir: str | Path = "runs/detect/exp", exist_ok: bool = False) -> None:
        """Write the drawings to `save_dir`, which is numbered if it exists, unless `exist_ok`."""
        directory = create_run_directory(Path(save_dir).parent, Path(save_dir).name, exist_ok)
        inputs = {result.path.resolve() for result in self._results if result.path}
        for file, image in zip(self.files, self._draw_images(labels), strict=True):
            target = directory / file
            save_image(target.with_stem(f"{target.stem}_detections") if target.resolve() in inputs else target, image)
        log.info(f"Saved {self.n} image(s) to {directory}")

    def crop(
        self, save: bool = True, save_dir: str | Path = "runs/detect/exp", exist_ok: bool = False
    ) -> list[dict[str, Any]]:
        """Return each object's `box`, `conf`, `cls`, `label` and pixels `im`. With `save`, also write the crops."""
        if save:
            directory = create_run_directory(Path(save_dir).parent, Path(save_dir).name, exist_ok)
            writer = CropWriter(directory, self._names, self._stems)
            for stem, result in zip(self._stems, self._results, strict=True):
                writer.write(stem, result.reader, result.instances)
        return [_build_crop(result, index) for result in self._results for index in range(len(result))]


def _build_rows(box_values: Array, result: Result) -> Tensor:
    """Return (n, 6) float32 rows: the (n, 4) `box_values`, then the confidences and class ids of `result`."""
    return torch.tensor(np.column_stack([box_values, result.scores, result.classes]), dtype=torch.float32)


def _build_crop(result: Result, index: int) -> dict[str, Any]:
    boxes, score, class_id = result.instances.boxes[[index]], result.scores[index], result.classes[index]
    return {
        "box": torch.tensor(boxes.bounding_boxes.array[0], dtype=torch.float32),
        "conf": torch.tensor(score, dtype=torch.float32),
        "cls": torch.tensor(class_id, dtype=torch.float32),
        "label": f"{result.class_names[class_id]} {score:.2f}",
        "im": crop_object(result.reader, boxes),
    }


class HubModel(nn.Module):
    """Call it with paths, RGB arrays or PIL images. A tensor skips the processing on both sides of the network."""

    conf, iou = 0.25, 0.45
    max_det: int | None = None
    classes: list[int] | None = None
    agnostic = multi_label = amp = False

    def __init__(self, info: ModelInfo, network: DetectionModel | None, backend: Backend | None = None) -> None:
        super().__init__()
        self.info, self.model, self.names, self.stride = info, network, dict(enumerate(info.names)), info.stride
        self._backend = backend
        self._backend_configuration: tuple[object, ...] = ()
        self._backend_weights = torch.empty(0)

    def _update_backend(self) -> Backend:
        """Return a fused copy of `model`, rebuilt after the user changes its device, precision, modules or weights."""
        if self.model is not None:
            # Values are compared, because a write through `tensor.data` leaves no other trace.
            tensors = (*self.model.parameters(), *self.model.buffers())
            weights = torch.cat([tensor.detach().flatten() for tensor in tensors if tensor.is_floating_point()])
            half = weights.is_cuda and (self.amp or tensors[0].dtype == torch.float16)
            precision = "fp16" if half else "fp32"
            configuration = (weights.device, precision, *self.model.modules())
            if configuration != self._backend_configuration or not torch.equal(weights, self._backend_weights):
                self._backend = NetworkBackend(copy.deepcopy(self.model).float(), self.info, weights.device, precision)
                self._backend_configuration, self._backend_weights = configuration, weights
        assert self._backend is not None
        return self._backend

    def forward(self, ims: Any, size: int | tuple[int, int] | None = None, augment: bool = False) -> Any:
        """Return `Detections`; or for a (batch, channels, height, width) tensor, (batch, boxes, 5 + classes) rows."""
        backend = self._update_backend()
        if isinstance(ims, Tensor):
            return torch.from_numpy(backend.forward(ims.detach().float().cpu().numpy())).to(ims.device)
        options = DetectorOptions.from_values(
            {
                "conf_thres": self.conf,
                "iou_thres": self.iou,
                "max_det": self.max_det,
                "classes": self.classes,
                "agnostic_nms": self.agnostic,
                "imgsz": size,
                "augment": augment,
            }
        )
        postprocessor = replace(PostProcessor.from_options(options), multi_label=self.multi_label)
        pipeline = Pipeline(backend, options, postprocessor)
        results = list(generate_results(pipeline, ims))
        milliseconds = tuple(1000 * seconds / max(len(results), 1) for seconds in pipeline.seconds.values())
        width, height = pipeline.planner.imgsz
        names = tuple(self.names[class_id] for class_id in range(len(self.names)))
        return Detections(results, names, milliseconds, shape=(len(results), self.info.channels, height, width))


def custom(path: str | Path, autoshape: bool = True, device: Any = None) -> nn.Module:
    """Load a checkpoint or an export. Without `autoshape`, a checkpoint's model takes only tensors."""
    options = DetectorOptions.from_values({"weights": path, "device": device})
    initialize_job(options)
    if is_export(Path(path)):
        backend = load_backend(options)
        return HubModel(backend.info, None, backend).eval()
    checkpoint = load_checkpoint(find_weights(path))
    return _wrap_model(checkpoint.build_model(), checkpoint.info, autoshape, device)


def build_baseline_model(
    name: str, pretrained: bool, channels: int, classes: int, autoshape: bool, device: Any
) -> nn.Module:
    """Build the YOLOv5 model `name`, with those of its official COCO weights that fit if `pretrained`."""
    if pretrained and (channels, classes) == (3, 80):
        return custom(f"{name}.pt", autoshape, device)
    network = DetectionModel(load_spec(f"{name}.yaml").with_values(nc=classes, ch=channels))
    if pretrained:
        log.info(transfer_weights(load_checkpoint(find_weights(f"{name}.pt")), network, keep_anchors=True))
    info = ModelInfo(names=tuple(map(str, range(classes))), stride=network.stride, channels=channels)
    return _wrap_model(network, info, autoshape, device)


def _wrap_model(network: DetectionModel, info: ModelInfo, autoshape: bool, device: Any) -> nn.Module:
    return (HubModel(info, network) if autoshape else DecodedModel(network)).eval().to(select_device(device))
