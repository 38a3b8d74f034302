"""Every call to PyTorch's tracer, which PyTorch has deprecated.

The newer ONNX exporter (`dynamo=True`) gives files that are no faster, and does not always honor --opset: see
docs/exports.md.
"""

import io
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from utils.core.console import log
from utils.core.errors import SkyoloError, get_first_line


def trace_onnx(module: nn.Module, example: Tensor, **kwargs: Any) -> bytes:
    """Serialize `module` as ONNX. `kwargs` are those of `torch.onnx.export`."""

    def serialize_module(module: nn.Module, buffer: Any) -> None:
        torch.onnx.export(module, (example,), buffer, dynamo=False, **kwargs)

    return _run_tracer(serialize_module, module, "ONNX")


def trace_torchscript(module: nn.Module, example: Tensor, freeze: bool, extra_files: dict[str, str]) -> bytes:
    """Serialize `module` as TorchScript, with `extra_files` (name to text) in its archive."""

    @torch.no_grad()
    def serialize_module(module: nn.Module, buffer: Any) -> None:
        traced = torch.jit.trace(module, example, check_trace=False)
        torch.jit.save(torch.jit.freeze(traced) if freeze else traced, buffer, extra_files)

    return _run_tracer(serialize_module, module, "TorchScript")


def _run_tracer(
    serialize_module: Callable[[nn.Module, io.BytesIO], None], module: nn.Module, format_name: str
) -> bytes:
    """Return what `serialize_module` writes for `module`, and log PyTorch's warnings."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        try:
            serialize_module(module, buffer)
        except Exception:
            _check_tracer(serialize_module, format_name)
            raise
    # PyTorch repeats its deprecation for each function that tracing calls, so those warnings become one line.
    deprecation = f"the {format_name} export uses PyTorch's tracer, which is deprecated."
    messages = (
        deprecation if issubclass(warning.category, DeprecationWarning | FutureWarning) else str(warning.message)
        for warning in caught_warnings
    )
    for message in dict.fromkeys(messages):
        log.info(f"torch {torch.__version__}: {message}")
    return buffer.getvalue()


def _check_tracer(serialize_module: Callable[[nn.Module, io.BytesIO], None], format_name: str) -> None:
    """Distinguish a missing tracer from a model that cannot be traced, by tracing a trivial module."""
    try:
        serialize_module(nn.ReLU().eval(), io.BytesIO())
    except Exception as error:  # a removed function, argument or module each raises its own exception
        raise SkyoloError(
            f"the {format_name} export needs PyTorch's tracer, which does not work in torch {torch.__version__} "
            f'({get_first_line(error)}). Install a release that has it: pip install "torch<2.15"'
        ) from error
