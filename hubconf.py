"""torch.hub entries: torch.hub.load("path/to/skyolo", "custom", "best.pt", source="local")."""

import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

dependencies = ["torch", "cv2", "pydantic", "yaml"]
_CHECKOUT = Path(__file__).resolve().parent


def _check_name_conflict(name: str) -> None:
    """Refuse if the top-level module `name` is the caller's own, and not this checkout's."""
    search_path = [entry for entry in sys.path if Path(entry).resolve() != _CHECKOUT]
    spec = sys.modules[name].__spec__ if name in sys.modules else PathFinder.find_spec(name, search_path)
    if spec and spec.origin and Path(spec.origin).resolve().parent.parent != _CHECKOUT:
        raise ImportError(
            f"Your own '{name}' ({spec.origin}) conflicts with this checkout's. Install the wheel with "
            f"'pip install {_CHECKOUT}', then use skyolo.Detector, or import skyolo before torch.hub.load."
        )


def _import_hub() -> ModuleType:
    """Import the implementation. A checkout's `models` and `utils` are top-level names; the wheel's are not."""
    is_wheel = "skyolo" in sys.modules and (Path(str(sys.modules["skyolo"].__file__)).parent / "utils").is_dir()
    if not is_wheel:
        _check_name_conflict("models")
        _check_name_conflict("utils")
    from skyolo.inference import hub

    return hub


def custom(path: str, autoshape: bool = True, _verbose: bool = True, device: Any = None) -> Any:
    """Load a skyolo or YOLOv5 checkpoint, or an export."""
    return _import_hub().custom(path, autoshape, device)


def _create_entry_point(name: str) -> Callable[..., Any]:
    def load_model(
        pretrained: bool = True,
        channels: int = 3,
        classes: int = 80,
        autoshape: bool = True,
        _verbose: bool = True,
        device: Any = None,
    ) -> Any:
        """Build a YOLOv5 baseline, with its official COCO weights if `pretrained`."""
        return _import_hub().build_baseline_model(name, pretrained, channels, classes, autoshape, device)

    return load_model


yolov5n, yolov5s, yolov5m, yolov5l, yolov5x = (_create_entry_point(f"yolov5{size}") for size in "nsmlx")
yolov5n6, yolov5s6, yolov5m6, yolov5l6, yolov5x6 = (_create_entry_point(f"yolov5{size}6") for size in "nsmlx")
