"""Trains the bundled weights in two stages: from scratch on NWPU VHR-10, and then on four datasets together.

Giving the command again continues a run that was stopped.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from models.checkpoints.checkpoint import Checkpoint, load_checkpoint
from skyolo import train
from utils.io.files import BUNDLED_WEIGHTS, get_packaged_path

PROJECT_DIRECTORY = Path("runs/bundled")
NWPU_ONLY_WEIGHTS = PROJECT_DIRECTORY / "nwpu-only.pt"
OTHER_DATASETS = [get_packaged_path(f"data/bundled/{name}.yaml") for name in ("SIMD", "DIOR", "RSOD")]
COMMON_SETTINGS: dict[str, Any] = {"imgsz": 512, "batch_size": 8, "noval": True}
FIRST_STAGE: dict[str, Any] = {"cfg": "yolov5n.yaml", "weights": "", "epochs": 90}
SECOND_STAGE: dict[str, Any] = {
    "weights": NWPU_ONLY_WEIGHTS,
    "hyp": get_packaged_path("data/bundled/hyp.yaml"),
    "epochs": 14,
    "image_weights": True,  # draws the few, crowded images of the other datasets more often
}
# Long sides of NWPU's train split as published, whatever size the copies at hand have: the median and 95th percentile.
ORIGINAL_LONG_SIDE, LARGE_LONG_SIDE = 939, 1154
REDUCED_LONG_SIDE = 640  # of the copies that the shipped file was trained on


def pack_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` in 16-bit floats, and with the scale of NWPU's original images."""
    weights = {name: value.half() if value.is_floating_point() else value for name, value in checkpoint.weights.items()}
    imgsz = checkpoint.info.imgsz
    scale_range = imgsz / LARGE_LONG_SIDE, imgsz / REDUCED_LONG_SIDE
    info = checkpoint.info.model_copy(update={"scale": imgsz / ORIGINAL_LONG_SIDE, "scale_range": scale_range})
    return replace(checkpoint, weights=weights, info=info)


def train_stage(name: str, settings: dict[str, Any], data: list[Any], data_root: list[str]) -> Checkpoint:
    """Train or resume the run `name`. Return its last epoch, so that the val splits choose nothing."""
    directory = PROJECT_DIRECTORY / name
    if (directory / "weights" / "last.pt").is_file():
        kwargs: dict[str, Any] = {"resume": directory}
    else:
        kwargs = COMMON_SETTINGS | settings | {"project": PROJECT_DIRECTORY, "name": name, "exist_ok": True}
    return pack_checkpoint(load_checkpoint(train(data=data, data_root=data_root, **kwargs).last))


def main() -> None:
    """Run both stages, and write the result to data/."""
    parser = argparse.ArgumentParser("python -m scripts.train_bundled", description=__doc__)
    parser.add_argument("--data", default="NWPU.yaml", help="or the YAML of a reduced copy of its splits")
    parser.add_argument(
        "--data-root", nargs=1 + len(OTHER_DATASETS), required=True, help="the directories of NWPU, SIMD, DIOR and RSOD"
    )
    arguments = parser.parse_args()
    train_stage("first", FIRST_STAGE, [arguments.data], arguments.data_root[:1]).save(NWPU_ONLY_WEIGHTS)
    checkpoint = train_stage("second", SECOND_STAGE, [arguments.data, *OTHER_DATASETS], arguments.data_root)
    checkpoint.save(get_packaged_path(f"data/{BUNDLED_WEIGHTS}"))


if __name__ == "__main__":
    main()
