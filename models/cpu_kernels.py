"""Faster CPU kernels for a fused network. They give the same results, but cannot be trained, moved or exported."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers.conv import Conv
from models.layers.grouped import InterleavedConv2d
from models.layers.upsample import TransposedUpsample, interleave_children
from models.plugins import is_plugin_module
from models.yolo import DetectionModel, replace_modules
from utils.core.console import log
from utils.core.errors import get_first_line

ONEDNN = torch.ops.mkldnn  # private operators, used only if verify_kernels passes
FUSED_ACTIVATIONS: dict[type[nn.Module], tuple[str, str | None]] = {
    nn.SiLU: ("swish", None),
    nn.ReLU: ("relu", None),
    nn.GELU: ("gelu", "none"),
    nn.Identity: ("none", None),
}


class FusedKernel:
    """A convolution and its activation as one oneDNN call, with the weights reordered once, not on every call.

    `geometry` is (padding, stride, dilation, groups), and `act` a key of FUSED_ACTIVATIONS.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: tuple[Any, ...], act: type[nn.Module]) -> None:
        self.weight, self.bias, self.geometry = weight, bias, geometry
        self.activation, self.algorithm = FUSED_ACTIVATIONS[act]
        self._weights_by_shape: dict[tuple[int, ...], Tensor] = {}
        self._weights_by_layout: dict[bytes, Tensor] = {}

    @classmethod
    def create_depthwise(cls, weight: Tensor, bias: Tensor | None, act: type[nn.Module] = nn.Identity) -> "FusedKernel":
        """Create a kernel of stride 1 that keeps the size, from a (channels, 1, k, k) `weight`."""
        return cls(weight, bias, ([weight.shape[2] // 2] * 2, [1, 1], [1, 1], len(weight)), act)

    def __call__(self, x: Tensor) -> Tensor:
        x, weight = x.to(self.weight.dtype), self._get_packed_weight(x.shape)  # a plugin layer may return fp32
        return ONEDNN._convolution_pointwise(x, weight, self.bias, *self.geometry, self.activation, [], self.algorithm)

    def _get_packed_weight(self, shape: torch.Size) -> Tensor:
        """Return the weight in the layout that oneDNN selects for an input of `shape`. Its own conversion is slow."""
        key = (*shape, torch.get_num_threads())
        if key not in self._weights_by_shape:
            packed = ONEDNN._reorder_convolution_weight(self.weight, *self.geometry, list(shape))
            layout = ONEDNN._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self._weights_by_shape[key] = self._weights_by_layout.setdefault(layout, packed)
        return self._weights_by_shape[key]


class PackedConv(nn.Module):
    """Replaces a Conv or a bare convolution, and keeps its attributes for any layer that reads them."""

    def __init__(self, conv: Any, act: nn.Module) -> None:
        super().__init__()
        self.conv, self.bn, self.act = conv, nn.Identity(), act
        self.input_copy_count = self.output_chunk_count = 1
        if isinstance(conv, InterleavedConv2d):
            self.input_copy_count = conv.out_channels // conv.groups
            self.output_chunk_count = conv.in_channels // conv.groups
            fused_activation = type(act) if self.output_chunk_count == 1 else nn.Identity  # it must follow the sum
            self.kernel = FusedKernel.create_depthwise(*conv.compute_depthwise_parameters(), fused_activation)
        else:
            geometry = list(conv.padding), list(conv.stride), list(conv.dilation), conv.groups
            self.kernel = FusedKernel(conv.weight, conv.bias, geometry, type(act))

    def __getattr__(self, name: str) -> Any:
        if name in self._modules or "conv" not in self._modules:
            return super().__getattr__(name)
        return getattr(self.conv, name)

    def forward(self, x: Tensor) -> Tensor:
        y = self.kernel(torch.cat([x] * self.input_copy_count, 1) if self.input_copy_count > 1 else x)
        if self.output_chunk_count == 1:
            return y
        first, *others = y.chunk(self.output_chunk_count, 1)
        return self.act(sum(others, first))


class PhasedUpsample(nn.Module):
    """A depthwise transposed convolution as an ordinary 3x3 for each of a pixel's four children."""

    def __init__(self, layer: TransposedUpsample) -> None:
        super().__init__()
        taps = F.pad(layer.weight.flip(2, 3), (1, 1, 1, 1))
        weight = torch.cat([taps[..., 1 - row :: 2, 1 - column :: 2] for row in (0, 1) for column in (0, 1)])
        self.kernel = FusedKernel.create_depthwise(weight, torch.as_tensor(layer.bias).repeat(4))

    def forward(self, x: Tensor) -> Tensor:
        return interleave_children(self.kernel(torch.cat([x] * 4, 1)).permute(0, 2, 3, 1), x)


def _build_replacement(module: Any) -> nn.Module | None:
    if is_plugin_module(module):  # these kernels return channels-last tensors, which its code may not accept
        return module
    if type(module) is TransposedUpsample:
        return PhasedUpsample(module)
    is_folded_block = type(module).forward is Conv.forward and isinstance(module.bn, nn.Identity)
    if is_folded_block and _is_packable(module.conv) and type(module.act) in FUSED_ACTIVATIONS:
        return PackedConv(module.conv, module.act)
    return PackedConv(module, nn.Identity()) if type(module) is nn.Conv2d and _is_packable(module) else None


def _is_packable(conv: Any) -> bool:
    is_plain = type(conv) in (nn.Conv2d, InterleavedConv2d)
    return is_plain and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)


@cache
def verify_kernels(dtype: torch.dtype = torch.float32) -> bool:
    """Whether the installed torch has the private operators, and they give the results of its public ones."""
    generator = torch.Generator().manual_seed(0)
    x, dense, depthwise, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)
        for shape in ((1, 8, 6, 7), (8, 8, 3, 3), (8, 1, 3, 3), (8,))
    )
    x = x.contiguous(memory_format=torch.channels_last)
    # Padding, stride and dilation differ, so that a change in the order of the arguments is detected.
    padding, stride, dilation = [3, 3], [2, 2], [1, 1]
    tolerance = 1e-3 if dtype == torch.float32 else 0.02
    try:
        if dtype == torch.bfloat16 and not ONEDNN._is_mkldnn_bf16_supported():
            return False
        for weight, activation in [(depthwise, nn.SiLU), *((dense, activation) for activation in FUSED_ACTIVATIONS)]:
            groups = x.shape[1] // weight.shape[1]
            actual = FusedKernel(weight, bias, (padding, stride, dilation, groups), activation)(x).float()
            expected = activation()(
                F.conv2d(x.float(), weight.float(), bias.float(), stride, padding, dilation, groups)
            )
            if actual.shape != expected.shape or not torch.allclose(actual, expected, rtol=tolerance, atol=tolerance):
                raise ArithmeticError(f"the result with {activation.__name__} differs from conv2d's")
    except Exception as error:  # a private operator may change in any way
        log.warning(
            f"The fused CPU kernels do not work with torch {torch.__version__} ({get_first_line(error)}). "
            "Using the standard ones, which are slower."
        )
        return False
    return True


def use_cpu_kernels(model: DetectionModel, dtype: torch.dtype = torch.float32) -> DetectionModel:
    """Replace the convolutions of the fused `model` in place, if the kernels work here in its `dtype`. Return it."""
    if torch.backends.mkldnn.is_available() and verify_kernels(dtype):
        replace_modules(model.model, _build_replacement)
    return model
