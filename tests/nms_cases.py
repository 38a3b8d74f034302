"""Inputs and assertions that the tests of NMS on tensors share, on the CPU and on a GPU."""

import numpy as np
import torch

from skyolo.inference.backends import device_nms
from skyolo.inference.postprocess import PostProcessor

POSTPROCESSORS = [
    PostProcessor(0.25, 0.45),
    PostProcessor(0.001, 0.6),
    PostProcessor(0.1, 0.0, agnostic=True),
    PostProcessor(0.1, 0.45, classes=(0, 2)),
    PostProcessor(0.1, 0.45, max_candidates=100),
    PostProcessor(0.25, 0.45, skips_nms=True),
]


def generate_rows(box_type, counts):
    """Return decoded rows of three classes, with `counts` scored rows in each image. Scores tie, and a box is NaN."""
    rng, shape = np.random.default_rng(0), (len(counts), max(counts))
    objects = rng.uniform((0, 0, 10, 10), (400, 400, 60, 60), (60, 4))
    boxes = objects[rng.integers(len(objects), size=shape)] + rng.normal(0, 2, (*shape, 4))
    boxes[0, 0] = np.nan
    objectness = rng.integers(1, 17, shape) / 16 * (np.arange(shape[1]) < np.array(counts)[:, None])
    columns = [boxes, objectness[..., None], rng.integers(1, 17, (*shape, 3)) / 16]
    if box_type == "oriented":
        columns.append(rng.normal(0.5, 0.4, (*shape, 1)))
    return np.concatenate(columns, 2).astype(np.float32)


def rank_rows(rows, postprocessor, device):
    thresholds = device_nms.Thresholds.from_tensor(device_nms.upload_settings(postprocessor, 3, device))
    return device_nms.rank_candidates(torch.from_numpy(rows).to(device), thresholds), thresholds


def assert_same_detections(expected_by_image, actual_by_image, tolerance=1e-3):
    for expected, actual in zip(expected_by_image, actual_by_image, strict=True):
        assert type(actual.boxes) is type(expected.boxes)
        np.testing.assert_allclose(actual.to_rows(), expected.to_rows(), atol=tolerance)
