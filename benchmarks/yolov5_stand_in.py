"""The stand-in for stock YOLOv5, whose time is nearly all its fused, eager, channels-first forward pass."""

import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from benchmarks.timing import read_images
from models.checkpoints.checkpoint import load_checkpoint
from models.fuse import fuse_model
from models.yolo import DecodedModel
from skyolo.inference.postprocess import PostProcessor
from utils.core.devices import select_device
from utils.core.types import Array
from utils.structures.instances import Instances
from utils.transforms.image import create_canvas, paste_image, resize_image, round_up, scale_size
from utils.visualization.drawing import Visualizer


def convert_image(rgb: Array, imgsz: int, device: torch.device) -> torch.Tensor:
    """Return `rgb` as a batch of one image in 0-1, with a long side of `imgsz`, padded to a multiple of 32."""
    size = scale_size((rgb.shape[1], rgb.shape[0]), imgsz / max(rgb.shape[:2]))
    canvas = create_canvas((round_up(size[0], 32), round_up(size[1], 32)), 3)
    paste_image(canvas, resize_image(rgb, size), 0, 0)
    return torch.from_numpy(canvas.transpose(2, 0, 1)[None].copy()).to(device) / 255


class Yolov5StandIn:
    def __init__(self, weights: str, conf: float, device: str) -> None:
        checkpoint = load_checkpoint(Path(weights))
        self.device, self.names = select_device(device), checkpoint.info.names
        self.network, self.postprocessor = (
            DecodedModel(fuse_model(checkpoint.build_model())).to(self.device),
            PostProcessor(conf, 0.45),
        )

    @torch.inference_mode()
    def __call__(self, rgb: Array, imgsz: int) -> Instances:
        rows, scale = self.network(convert_image(rgb, imgsz, self.device))[0], imgsz / max(rgb.shape[:2])
        detections = self.postprocessor.select_from_rows(rows[rows[:, 4] > self.postprocessor.confidence].cpu().numpy())
        return detections.with_boxes(detections.boxes.scale(1 / scale))


@torch.inference_mode()
def time_forward_passes(weights: str, source: str, conf: float, device: str) -> dict[str, Any]:
    """The network alone, on images that are converted beforehand."""
    model = Yolov5StandIn(weights, conf, device)
    batches = [convert_image(rgb, 640, model.device) for rgb in read_images(sorted(Path(source).iterdir()))]
    for _ in range(2):  # the first round sets up each shape's kernels
        start = time.perf_counter()
        for batch in batches:
            model.network(batch)[0, 0, 0].item()  # reading a value waits for a GPU
    return {"seconds": time.perf_counter() - start}


def time_directory(weights: str, source: str, conf: float, device: str) -> dict[str, Any]:
    start, boxes = time.perf_counter(), 0
    model = Yolov5StandIn(weights, conf, device)
    visualizer = Visualizer(model.names)
    for file in sorted(Path(source).iterdir()):
        rgb = np.asarray(cv2.imread(str(file), cv2.IMREAD_COLOR_RGB))
        detections = model(rgb, 640)
        cv2.imwrite(f"stock-{file.name}", cv2.cvtColor(visualizer.draw_on(rgb, detections), cv2.COLOR_RGB2BGR))
        boxes += len(detections)
    return {"seconds": time.perf_counter() - start, "note": f"{boxes} boxes"}
