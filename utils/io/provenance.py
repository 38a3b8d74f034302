"""Recognizing skyolo's checkpoints, exports and runs by their content, where no manifest records them."""

import os
import zipfile
from pathlib import Path

HEADER_BYTES = 1 << 16
ONNX_METADATA_ENTRY = b"\n\x06skyolo\x12"  # protobuf: field 1 (key) with 6 bytes, then field 2 (value)
METADATA_BYTES = 16 << 20  # metadata holds up to 20,000 class names twice
OPENVINO_SUFFIXES = (".xml", ".bin", ".yaml")
ARCHIVE_SIGNATURES = {".pt": ("/data.pkl", b"\x06\0\0\0skyolo"), ".torchscript": ("/extra/config.txt", b'"skyolo": ')}

RUN_SIGNATURES = (
    ("detect", "progress.jsonl", b'{"version": 1, "options": '),
    ("train", "opt.yaml", b"\ndata_root: "),
    ("val", "metrics.json", b'"map50_95": '),
    ("ablate", "ablation.csv", b"coco_ap50_mean"),
    ("val", "study.csv", b"imgsz,protocol,map50,"),
)
"""The command, a file that its runs hold, and bytes near the start of that file."""


def has_skyolo_metadata(path: Path) -> bool:
    """Return whether `path` is a checkpoint or an export's file that skyolo serialized."""
    if path.parent.name.endswith("_openvino_model") and path.suffix in OPENVINO_SUFFIXES:
        return contains_bytes(path.with_suffix(".yaml"), b"\nskyolo: ", METADATA_BYTES)
    if path.suffix == ".onnx":
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - METADATA_BYTES, 0))
            return ONNX_METADATA_ENTRY in file.read()
    if path.suffix not in ARCHIVE_SIGNATURES:
        return False
    member_suffix, signature = ARCHIVE_SIGNATURES[path.suffix]
    try:
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if name.endswith(member_suffix)]
            return bool(members) and signature in archive.open(members[0]).read(METADATA_BYTES)
    except zipfile.BadZipFile:
        return False


def contains_bytes(path: Path, signature: bytes, limit: int = HEADER_BYTES) -> bool:
    """Return whether `path` is a readable file with `signature` in its first `limit` bytes."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return signature in file.read(limit)


def identify_run_command(directory: Path) -> str | None:
    """Return the command whose outputs `directory` holds, or None."""
    for command, name, signature in RUN_SIGNATURES:
        if contains_bytes(directory / name, signature):
            return command
    return "check" if all(os.path.isfile(directory / name) for name in ("problems.txt", "samples.jpg")) else None
