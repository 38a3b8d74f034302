"""Checkpoints: tensors and plain values under a format version, so that opening one runs no code."""

import hashlib
import io
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from models.checkpoints.info import ModelInfo
from models.checkpoints.migration import migrate_v1_spec
from models.checkpoints.stand_ins import load_with_stand_ins
from models.checkpoints.yolov5_checkpoint import convert_checkpoint
from models.spec import ModelSpec
from models.yolo import DetectionModel
from utils.core.errors import SkyoloError, get_first_line
from utils.io.config import validate_config
from utils.io.files import write_bytes

# Version 2 adds keys to `info`. Their defaults mean "not recorded", which is how version 1 opens.
# It also reads some rows of `spec` differently: see migrate_v1_spec.
FORMAT_VERSION = 2
MAX_UNPACKED_BYTES = 16 << 30


@dataclass(frozen=True)
class Checkpoint:
    """A model's architecture, its state_dict `weights`, and the description of its inputs and outputs."""

    spec: ModelSpec
    weights: dict[str, Tensor]
    info: ModelInfo
    history: list[dict[str, float]] = field(default_factory=list)
    """The rows of results.csv."""
    training: dict[str, Any] | None = None
    """What resuming needs; None once the run has finished."""
    origin: str = "checkpoint"
    """The name that error messages give it: its path, once loaded."""
    refusal: str | None = None
    """Why `spec` does not reproduce a YOLOv5 checkpoint's network. Its weights can still be transferred."""

    def build_model(self) -> DetectionModel:
        """Build a new model with these weights, in evaluation mode on the CPU."""
        if self.refusal:
            raise SkyoloError(self.refusal)
        with torch.random.fork_rng(devices=[]):  # loading must not advance the caller's random generator
            model = DetectionModel(self.spec, self.origin)
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            detail = " ".join(str(error).split())[:300]
            raise SkyoloError(f"{self.origin}: its weights do not fit its architecture. {detail}") from error
        return model.eval()

    def compute_checksum(self) -> str:
        """Return the SHA-256 of the weights' values, in hexadecimal."""
        checksum = hashlib.sha256()
        for tensor in self.weights.values():
            checksum.update(tensor.float().numpy().tobytes())
        return checksum.hexdigest()

    def save(self, path: Path) -> None:
        """Write the checkpoint to `path` atomically, in the current format version."""
        content = {
            "format": "skyolo",
            "version": FORMAT_VERSION,
            "spec": self.spec.model_dump(mode="json"),
            "weights": {name: tensor.cpu() for name, tensor in self.weights.items()},
            "info": self.info.model_dump(mode="json"),
            "history": self.history,
            "training": self.training,
        }
        buffer = io.BytesIO()
        torch.save(content, buffer)
        write_bytes(path, buffer.getvalue(), durable=True)


def load_checkpoint(path: Path) -> Checkpoint:
    """Load a skyolo checkpoint of any format version, or convert a YOLOv5 one."""
    content = _load_restricted(path)
    try:
        if content.get("format") != "skyolo":
            content = {"version": FORMAT_VERSION, **convert_checkpoint(content, path)}
        if content["version"] > FORMAT_VERSION:
            raise SkyoloError(f"{path}: written by a newer skyolo (format {content['version']}). Upgrade to open it.")
        spec = validate_config(ModelSpec, content["spec"], path)
        checkpoint = Checkpoint(
            spec=migrate_v1_spec(spec) if content["version"] == 1 else spec,
            weights={name: tensor.detach() for name, tensor in content["weights"].items()},
            info=validate_config(ModelInfo, content["info"], path),
            history=content.get("history", []),
            training=content.get("training"),
            origin=str(path),
            refusal=content.get("refusal"),
        )
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise SkyoloError(f"{path}: a PyTorch file, but not a skyolo or YOLOv5 detection checkpoint.") from error
    if len(checkpoint.info.names) != checkpoint.spec.nc:
        raise SkyoloError(f"{path}: it has {len(checkpoint.info.names)} names for {checkpoint.spec.nc} classes.")
    return checkpoint


def _load_restricted(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise SkyoloError(f"{path}: unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GB.")
            return load_with_stand_ins(path, archive)
    except SkyoloError:
        raise
    except OSError as error:
        raise SkyoloError(f"{path}: {error.strerror or error}.") from error
    except Exception as error:  # a damaged archive or pickle fails in many ways
        raise SkyoloError(f"{path}: not a checkpoint, or a damaged one ({get_first_line(error)[:100]}).") from error
