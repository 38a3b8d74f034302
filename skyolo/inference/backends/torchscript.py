"""Running TorchScript exports."""

import json
import re
import zipfile
from pathlib import Path

import torch

from skyolo.inference.backends.metadata import DEFAULT_IMGSZ
from skyolo.inference.backends.pytorch import TorchThreads
from utils.core.devices import select_device
from utils.core.errors import SkyoloError, format_list
from utils.core.types import Array

MAX_CODE_BYTES = 16 << 20
# A TorchScript file is a program, and some operators read or write files. A traced detector needs none of them.
FORBIDDEN_OPERATORS = re.compile(
    r"__[gs]etstate__|\b(?:from_file|save|load|print|fork|rpc_\w+|set_|as_strided\w*|_reshape_alias)\b"
    r"|\bops\.(?!prim\.(?:NumToTensor|dtype|device)\b|prepacked\.)\w*"
)


def _refuse_side_effects(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        code = [member for member in archive.infolist() if member.filename.lower().endswith(".py")]
        if sum(member.file_size for member in code) > MAX_CODE_BYTES:
            raise SkyoloError(f"{path}: its code is past the limit of {MAX_CODE_BYTES >> 20} MB.")
        forbidden_names = {
            name for member in code for name in FORBIDDEN_OPERATORS.findall(archive.read(member).decode())
        }
    if forbidden_names:
        raise SkyoloError(
            f"{path}: refused, because its code uses {format_list(sorted(forbidden_names))}, as no plain detector does."
        )


class TorchScriptBackend(TorchThreads):
    """A TorchScript export, whose code is checked for operators with side effects before it is loaded."""

    def __init__(self, path: Path, device: str = "", data: str | None = None) -> None:
        _refuse_side_effects(path)
        self._device = select_device(device)
        self.on_cpu = self._device.type == "cpu"
        extra_files = {"config.txt": ""}
        if not hasattr(torch.jit, "load"):
            raise SkyoloError(f"{path}: torch {torch.__version__} has no TorchScript. Use the checkpoint or ONNX.")
        self._module = torch.jit.load(path, self._device, extra_files).eval()
        config = json.loads(extra_files["config.txt"] or "{}")
        shape = config.get("shape", [1, 3, DEFAULT_IMGSZ, DEFAULT_IMGSZ])
        self._load_metadata(path, config, [None, shape[1], None, None] if config.get("dynamic") else shape, data)

    @torch.inference_mode()
    def forward(self, images: Array, stream_count: int = 1) -> Array:
        self.limit_threads(stream_count)
        with torch.jit.optimized_execution(False):  # profiling runs cost more than they save, for each new shape
            output = self._module(torch.from_numpy(images).to(self._device, memory_format=torch.channels_last))
        return (output[0] if isinstance(output, tuple | list) else output).float().cpu().numpy()
