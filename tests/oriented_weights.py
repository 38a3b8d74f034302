"""An oriented model that finds the generated objects, without training one."""

import torch

from models.checkpoints.checkpoint import Checkpoint, load_checkpoint
from models.yolo import DetectionModel
from tests.helpers import TINY_WEIGHTS


def write_oriented_weights(path):
    """Write the tiny model with an oriented head, whose angles are arbitrary."""
    checkpoint = load_checkpoint(TINY_WEIGHTS)
    model = DetectionModel(checkpoint.spec.with_values(box_type="oriented"))
    model.load_state_dict(checkpoint.weights, strict=False)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.head.orientation.parameters():
        parameter.data = 0.1 * torch.randn(parameter.shape, generator=generator)
    Checkpoint(model.spec, model.state_dict(), checkpoint.info.model_copy(update={"box_type": "oriented"})).save(path)
    return path
