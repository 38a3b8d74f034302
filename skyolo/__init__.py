"""skyolo: a YOLOv5-compatible object detector for aerial and satellite images.

Each public name is imported on first use, so that `--help` and ONNX inference never load PyTorch.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skyolo.api import *  # noqa: F403

__version__ = "0.1.0"
__all__ = [  # noqa: F405
    "C3",
    "Annotation",
    "Assigner",
    "Bottleneck",
    "BoxCoder",
    "Callback",
    "Conv",
    "Criterion",
    "CrossStage",
    "DWConv",
    "Detector",
    "Head",
    "LabelFormat",
    "LossConfig",
    "Metrics",
    "Result",
    "RunState",
    "SkyoloError",
    "Targets",
    "compare",
    "export",
    "make_cell_grid",
    "prune",
    "register_box_loss",
    "register_callback",
    "register_format",
    "register_layer",
    "train",
    "validate",
]

# `models` and `utils` are top-level packages in a checkout, and subpackages in the wheel.
_PREFIX = "skyolo." if importlib.util.find_spec("skyolo.utils") else ""
_NAMES_BY_MODULE = {
    f"{_PREFIX}models.layers.conv": ("Conv", "DWConv"),
    f"{_PREFIX}models.layers.csp": ("C3", "Bottleneck", "CrossStage"),
    f"{_PREFIX}models.registry": ("register_layer",),
    f"{_PREFIX}models.box_coders": ("BoxCoder", "make_cell_grid"),
    f"{_PREFIX}models.heads.base": ("Head",),
    f"{_PREFIX}models.losses.base": ("Assigner", "Criterion"),
    f"{_PREFIX}models.losses.config": ("LossConfig",),
    f"{_PREFIX}utils.structures.targets": ("Targets",),
    "skyolo.comparison.job": ("compare",),
    "skyolo.exporting.job": ("export",),
    "skyolo.inference.detector": ("Detector",),
    "skyolo.inference.result": ("Result",),
    "skyolo.pruning.job": ("prune",),
    "skyolo.training.callbacks.base": ("Callback", "RunState", "register_callback"),
    "skyolo.training.job": ("train",),
    "skyolo.evaluation.job": ("validate",),
    "skyolo.evaluation.report": ("Metrics",),
    f"{_PREFIX}utils.datasets.formats": ("LabelFormat", "register_format"),
    f"{_PREFIX}utils.datasets.labels": ("Annotation",),
    f"{_PREFIX}utils.core.errors": ("SkyoloError",),
    f"{_PREFIX}models.losses.box_losses": ("register_box_loss",),
}
_DEFINED_NAMES = {"compare": "compare_runs"}


def __getattr__(name: str) -> Any:
    if name == "register_layer":
        # The built-in layers register first, so that a duplicate name is reported in the plugin that repeats it.
        importlib.import_module(f"{_PREFIX}models.parser")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(module), _DEFINED_NAMES.get(name, name))
    raise AttributeError(f"module 'skyolo' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
