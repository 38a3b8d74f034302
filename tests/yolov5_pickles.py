"""An independent, plain implementation of YOLOv5's documented layers, pickled under YOLOv5's class names."""

import sys
from types import ModuleType
from unittest import mock

import torch
from torch import nn

from tests.helpers import randomize_weights

ANCHORS = [[10, 13, 16, 30, 33, 23]]


class Conv(nn.Module):
    def __init__(self, c_in, c_out, kernel=1, stride=1):
        super().__init__()
        padding = kernel // 2 if isinstance(kernel, int) else tuple(size // 2 for size in kernel)
        self.conv = nn.Conv2d(c_in, c_out, kernel, stride, padding, bias=False)
        self.bn, self.act = nn.BatchNorm2d(c_out, eps=0.001), nn.SiLU()

    def forward(self, x):
        return self.act(self.bn(self.conv(x)) if hasattr(self, "bn") else self.conv(x))


class Bottleneck(nn.Module):
    def __init__(self, width, kernels=(1, 3)):
        super().__init__()
        self.cv1, self.cv2, self.add = Conv(width, width, kernels[0]), Conv(width, width, kernels[1]), True

    def forward(self, x):
        return self.cv2(self.cv1(x)) + x * self.add


class CrossConv(Bottleneck):
    def __init__(self, width):
        super().__init__(width, ((1, 3), (3, 1)))


class C3(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.cv1, self.cv2, self.cv3 = Conv(16, 8), Conv(16, 8), Conv(16, 16)
        self.m = inner or nn.Sequential(Bottleneck(8), Bottleneck(8))

    def forward(self, x):
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))


class C3TR(C3):
    def __init__(self):
        super().__init__(TransformerBlock())


class C3x(C3):
    def __init__(self):
        super().__init__(nn.Sequential(CrossConv(8), CrossConv(8)))


class C3SPP(C3):
    def __init__(self):
        super().__init__(SPP())


class SPP(nn.Module):
    def __init__(self):
        super().__init__()
        self.cv1, self.cv2 = Conv(8, 4), Conv(12, 8)
        self.m = nn.ModuleList([nn.MaxPool2d(3, 1, 1), nn.MaxPool2d(5, 1, 2)])

    def forward(self, x):
        x = self.cv1(x)
        return self.cv2(torch.cat([x, self.m[0](x), self.m[1](x)], 1))


class SPPF(nn.Module):
    def __init__(self, kernel=5):
        super().__init__()
        self.cv1, self.cv2, self.m = Conv(16, 8), Conv(32, 16), nn.MaxPool2d(kernel, 1, kernel // 2)

    def forward(self, x):
        x = self.cv1(x)
        return self.cv2(torch.cat([x, self.m(x), self.m(self.m(x)), self.m(self.m(self.m(x)))], 1))


class TransformerLayer(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("q", "k", "v", "fc1", "fc2"):
            self.add_module(name, nn.Linear(8, 8, bias=False))
        self.ma = nn.MultiheadAttention(8, 4)

    def forward(self, tokens):
        attended = tokens + self.ma(self.q(tokens), self.k(tokens), self.v(tokens))[0]
        return attended + self.fc2(self.fc1(attended))


class TransformerBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.tr = nn.Linear(8, 8), nn.Sequential(TransformerLayer(), TransformerLayer())

    def forward(self, x):
        tokens = torch.einsum("bct->tbc", x.flatten(2))
        return torch.einsum("tbc->bct", self.tr(tokens + self.linear(tokens))).reshape(x.shape)


class BottleneckCSP(nn.Module):
    def __init__(self):
        super().__init__()
        self.cv1, self.m, self.cv4 = Conv(16, 8), nn.Sequential(Bottleneck(8), Bottleneck(8)), Conv(16, 16)
        self.cv2, self.cv3 = nn.Conv2d(16, 8, 1, bias=False), nn.Conv2d(8, 8, 1, bias=False)
        self.bn, self.act = nn.BatchNorm2d(16, eps=0.001), nn.LeakyReLU(0.1)

    def forward(self, x):
        main_branch, bypass = self.cv3(self.m(self.cv1(x))), self.cv2(x)
        return self.cv4(self.act(self.bn(torch.cat([main_branch, bypass], 1))))


class DWConvTranspose2d(nn.ConvTranspose2d):
    def __init__(self):
        super().__init__(16, 16, 4, 2, 1, groups=16)


class Contract(nn.Module):
    gain = 1

    def forward(self, x):
        return x


class FReLU(nn.SiLU):
    """Stands for an activation that a user has added to YOLOv5's source."""


class Detect(nn.Module):
    def __init__(self, stride):
        super().__init__()
        self.nc, self.stride = 2, torch.tensor([float(stride)])
        self.m = nn.ModuleList([nn.Conv2d(16, 21, 1)])
        self.register_buffer("anchors", torch.tensor(ANCHORS).view(1, 3, 2) / stride)

    def forward(self, x):
        return self.m[0](x).unflatten(1, (3, 7)).permute(0, 1, 3, 4, 2)


class DetectionModel(nn.Module):
    """A Conv of stride 4, then `layer`, which `row` describes as [repeats, name, arguments], then Detect."""

    def __init__(self, layer=None, row=(2, "C3", [16]), stride=4):
        super().__init__()
        self.model = randomize_weights(nn.Sequential(Conv(3, 16, 5, 4), layer or C3(), Detect(stride)))
        self.names, self.stride = {0: "plane", 1: "ship"}, torch.tensor([float(stride)])
        self.yaml = {
            "nc": 2,
            "anchors": ANCHORS,
            "backbone": [[-1, 1, "Conv", [16, 5, 4]], [-1, *row]],
            "head": [[[1], 1, "Detect", ["nc", "anchors"]]],
        }

    def forward(self, images):
        return self.model(images)


def save_yolov5_checkpoint(model, path="yolov5.pt", package="models", **other_entries):
    """Pickle `model` with this file's classes named as in `package`.common."""
    module = ModuleType(f"{package}.common")
    modules = {name: ModuleType(name) for name in ("yolov5", package)} | {module.__name__: module}
    classes = {type(layer) for layer in model.modules() if type(layer).__module__ == __name__}
    try:
        for cls in classes:
            cls.__module__ = module.__name__
            setattr(module, cls.__name__, cls)
        with mock.patch.dict(sys.modules, modules):
            torch.save({"model": model.eval(), **other_entries}, path)
    finally:
        for cls in classes:
            cls.__module__ = __name__
    return path
