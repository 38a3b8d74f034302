"""Giving untrained networks realistic work. The peers' weights cannot be fetched, and time does not depend on them."""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn

DETECTION_BOX_COUNT, VALIDATION_BOX_COUNT = 10, 300  # boxes an image, at detection's and at validation's threshold


def list_sample_files(directory: str) -> list[Path]:
    files = sorted(Path(directory).iterdir())
    return files[:: max(len(files) // 8, 1)][:8]


def calibrate_batch_norms(network: nn.Module, directory: str) -> None:
    """With fresh batch norms, activations fade to nothing and every box scores the same."""
    pixels = np.stack(
        [cv2.resize(np.asarray(cv2.imread(str(file))), (320, 320)) for file in list_sample_files(directory)]
    )
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        network.train()(torch.from_numpy(pixels).flip(3).permute(0, 3, 1, 2) / 255)
    network.eval()


def compute_thresholds(scores: list[list[float]]) -> dict[str, float]:
    """The confidences that leave DETECTION_BOX_COUNT and VALIDATION_BOX_COUNT boxes an image."""
    ranked = sorted((score for image in scores for score in image), reverse=True)
    return {
        task: ranked[min(count * len(scores), len(ranked)) - 1]
        for task, count in (("detect", DETECTION_BOX_COUNT), ("val", VALIDATION_BOX_COUNT))
    }
