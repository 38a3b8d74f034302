"""Parameter and floating-point operation counts of a model."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from models.layers.grouped import InterleavedConv2d
from models.yolo import DetectionModel

# thop selects its rule by a module's exact class, so it does not count subclasses such as TransposedUpsample.
CONVOLUTION_TYPES = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d, InterleavedConv2d)
NORMALIZATION_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.LayerNorm, nn.InstanceNorm2d)
UPSAMPLE_MACS = {"nearest": 1, "bilinear": 11, "bicubic": 259}


def count_parameters(module: nn.Module) -> int:
    """Return the number of values in the parameters of `module`, frozen ones included."""
    return sum(parameter.numel() for parameter in module.parameters())


def count_gflops(model: DetectionModel, imgsz: int = 640) -> float:
    """Return twice the multiply-adds of all convolutions, in billions, for one `imgsz` x `imgsz` image."""
    meta_model = copy.deepcopy(model).eval().to("meta")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        meta_model(torch.zeros(1, model.spec.ch, imgsz, imgsz, device="meta"))
    return counter.get_flop_counts()["Global"][torch.ops.aten.convolution] / 1e9


def count_thop_gflops(model: DetectionModel, imgsz: int = 640) -> float:
    """Return the GFLOPs that YOLOv5 and the papers print: thop's count for one stride-sized image, scaled to `imgsz`.

    Unlike `count_gflops`, this includes normalization, upsampling and linear layers.
    """
    mac_counts = []

    def record_macs(module: nn.Module, inputs: object, output: Tensor) -> None:
        mac_counts.append(output.numel() * _count_macs_per_output(module))

    model = copy.deepcopy(model).cpu().eval()
    for module in filter(_count_macs_per_output, model.modules()):
        module.register_forward_hook(record_macs)
    with torch.no_grad():
        model(torch.zeros(1, model.spec.ch, model.stride, model.stride))
    return 2 * sum(mac_counts) * (imgsz / model.stride) ** 2 / 1e9


def _count_macs_per_output(module: Any) -> int:
    """Return the multiply-adds that thop counts for each output value of `module`, excluding its children."""
    if type(module) in CONVOLUTION_TYPES:
        return module.in_channels // module.groups * math.prod(module.kernel_size)
    if type(module) in NORMALIZATION_TYPES:
        return 2 if module.weight is None else 4
    if type(module) is nn.Upsample:
        return UPSAMPLE_MACS.get(module.mode, 0)
    return module.in_features if type(module) is nn.Linear else 0
