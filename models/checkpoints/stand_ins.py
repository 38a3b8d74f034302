"""Restricted unpickling, with an inert stand-in for each class that a YOLOv5 checkpoint names."""

import io
import pickletools
import re
import threading
import zipfile
from pathlib import Path
from typing import Any

import torch

from utils.core.errors import SkyoloError, format_list

STAND_IN_PATTERN = re.compile(
    r"(yolov5\.)?models\.(yolo|common|experimental)\.\w+|torch\.nn\.modules\.\w+\.\w+|pathlib(\._local)?\.\w*Path"
    r"|numpy\._?core\.multiarray\.(scalar|_reconstruct)|numpy\.(dtype|ndarray)|argparse\.Namespace"
)
# PyTorch has one allow-list for the whole process. Under names of their own, stand-ins neither replace a class that
# the caller has allow-listed nor are replaced by it.
NAME_PREFIX = "skyolo_stand_in."
_ALLOW_LIST_LOCK = threading.Lock()


class StandIn:
    """Accepts whatever the pickle passes, keeps its attributes in `state` and does nothing."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = {}

    def __setstate__(self, state: object) -> None:
        self.state = state


def load_with_stand_ins(path: Path, archive: zipfile.ZipFile) -> Any:
    """Load the PyTorch file `path`, which is open as `archive`, with `weights_only=True`."""
    unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if refused := sorted(name for name in unsafe_names if not STAND_IN_PATTERN.fullmatch(name)):
        raise SkyoloError(
            f"{path}: refused, because it names {format_list(refused)}. "
            "Only skyolo and YOLOv5 detection checkpoints open, and none may run code."
        )
    pickle_name = f"{archive.namelist()[0].partition('/')[0]}/data.pkl"
    renamed_pickle, names = _prefix_class_names(archive.read(pickle_name))
    if not names:
        return torch.load(path, map_location="cpu", weights_only=True)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as renamed_archive:
        for member in archive.namelist():
            renamed_archive.writestr(member, renamed_pickle if member == pickle_name else archive.read(member))
    buffer.seek(0)
    stand_ins: list[Any] = [(_create_stand_in(name), NAME_PREFIX + name) for name in names]
    with _ALLOW_LIST_LOCK, torch.serialization.safe_globals(stand_ins):
        return torch.load(buffer, map_location="cpu", weights_only=True, mmap=False)


def _prefix_class_names(pickle: bytes) -> tuple[bytes, set[str]]:
    """Put NAME_PREFIX before each name in `pickle` that has a stand-in. Also returns those names."""
    parts, names, start = [], set(), 0
    for opcode, argument, position in pickletools.genops(pickle):
        if opcode.name == "GLOBAL" and STAND_IN_PATTERN.fullmatch(name := str(argument).replace(" ", ".")):
            end = (position or 0) + 1  # the module's name follows the one-byte opcode
            parts.append(pickle[start:end])
            names.add(name)
            start = end
    return NAME_PREFIX.encode().join([*parts, pickle[start:]]), names


def _create_stand_in(name: str) -> type:
    module_name, _, class_name = name.rpartition(".")
    return type(class_name, (StandIn,), {"__module__": module_name})
