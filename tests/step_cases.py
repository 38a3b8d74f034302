"""Short training runs whose replayed and eager results must agree, on a GPU and on a CPU that imitates its graphs."""

import copy
import inspect
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from models.heads.base import Head
from models.registry import LAYERS
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo.options.train import TrainOptions
from skyolo.training import graphs
from skyolo.training.distillation import DistilledNetwork, Teacher
from skyolo.training.distributed import DistributedContext
from skyolo.training.hyp import Hyp
from skyolo.training.image_cache import TrainingImages
from skyolo.training.loader import Loader
from skyolo.training.optimizers import Schedule
from skyolo.training.step import NetworkWithLoss, TrainStep
from skyolo.training.torch_state import isolate_torch_state
from tests.helpers import TINY, draw_boxes, make_labels, randomize_weights, write_file
from utils.datasets.samples import Sample
from utils.io.imagery.bands import BandConfig
from utils.transforms.augmentations import AugmentationSampler

IMGSZ, IMAGE_COUNT, BATCH_SIZE, EPOCH_COUNT = 64, 10, 4, 3  # each epoch ends with a partial batch
# The rates, the momentum and the number of accumulated batches all change after the graphs are captured.
HYP_VALUES = {"optimizer": "Muon", "lr0": 0.003, "warmup_bias_lr": 0, "nominal_batch": 8, "ema_steps": 3}
HYP_VALUES |= {"warmup_epochs": 2, "warmup_min_batches": 0, "warmup_momentum": 0.3, "new_class_lr_factor": 3}


@dataclass(frozen=True)
class StepCase:
    head: str = "Detect"
    cfg: str | None = None
    """A shipped model, in place of the tiny one with `head`."""
    box_type: str = "horizontal"
    precision: torch.dtype = torch.float32
    has_teacher: bool = False
    labeled_class_ids: tuple[int, ...] | None = None
    max_resident_bytes: int = 10**9
    hyp_values: dict = field(default_factory=dict)
    loader_options: dict = field(default_factory=dict)


def list_head_cases():
    """Return a case for each registered head, with each box type that it has."""
    heads = {name: layer for name, layer in LAYERS.entries.items() if isinstance(layer.build, type)}
    return {
        f"{name} {box_type}": StepCase(name, box_type=box_type, hyp_values={"degrees": 180 * (box_type == "oriented")})
        for name, layer in heads.items()
        if issubclass(layer.build, Head)
        for box_type in ("horizontal", "oriented")[: 1 + ("box_type" in layer.takes)]
    }


HEAD_CASES = list_head_cases()
OPTION_CASES = {
    "SGD": StepCase(hyp_values={"optimizer": "SGD", "lr0": 0.05}),
    "fp16": StepCase(precision=torch.float16),
    "teacher": StepCase(has_teacher=True, labeled_class_ids=(0, 1)),
    "streamed images, mixup and copy-paste": StepCase(
        max_resident_bytes=40_000, hyp_values={"mixup": 1, "copy_paste": 0.5}
    ),
    "rect and multi-scale": StepCase(hyp_values={"mosaic": 0}, loader_options={"rect": True, "multi_scale": True}),
}


class ReadOnHost(nn.Module):
    """A layer that no graph can capture."""

    def forward(self, features):
        return features * (features.abs().max().item() >= 0)


def build_network(case):
    torch.manual_seed(0)
    if case.cfg:
        return DetectionModel(load_spec(case.cfg).with_values(nc=3, box_type=case.box_type))
    parameters = inspect.signature(LAYERS[case.head].build).parameters
    arguments = [
        value for name, value in {"nc": "nc", "anchors": "anchors", "width": "32"}.items() if name in parameters
    ]
    text = TINY.read_text().replace("Detect, [nc, anchors]", f"{case.head}, [{', '.join(arguments)}]")
    return DetectionModel(load_spec(write_file("case.yaml", text)).with_values(box_type=case.box_type))


def build_samples(case):
    samples = []
    for index in range(IMAGE_COUNT):
        size, boxes = (64, 48) if index % 2 else (40, 64), [(2 + index, 4, 20 + index, 20), (8, 26, 30, 36 + index)]
        labels = replace(make_labels(boxes, [0, 1]), has_outline=np.ones(2, bool))
        labels = labels.to_oriented() if case.box_type == "oriented" else labels
        path = write_file(f"case{index}.png", draw_boxes(size, boxes, index % 3))
        samples.append(Sample(path, size, labels, labeled_class_ids=case.labeled_class_ids))
    return samples


def build_run(case, device, replays_graphs):
    """Return a `TrainStep` and a `Loader` that renders on `device`. `graphs.create_recorder` gives the recorder."""
    hyp, distributed = Hyp(**HYP_VALUES | case.hyp_values), DistributedContext(device)
    network = build_network(case)
    images = TrainingImages(build_samples(case), np.ones((IMAGE_COUNT, 2)), BandConfig(), None)
    create_loader = partial(Loader, images=images, batch_size=BATCH_SIZE, class_count=3, distributed=distributed)
    loader = create_loader(
        sampler=AugmentationSampler(images, hyp, IMGSZ), stride=network.stride, worker_count=2, **case.loader_options
    )
    loader.create_device_cache(case.max_resident_bytes)
    build_model = NetworkWithLoss
    if case.has_teacher:  # one teaches predictions, and the other's weight follows the run's progress
        teacher_network = randomize_weights(copy.deepcopy(network))
        teachers = [Teacher("a", teacher_network, {0: 0, 2: 1}, 1, 1), Teacher("b", teacher_network, {}, 1, 0)]
        build_model = partial(DistilledNetwork, teachers=teachers)
    model = build_model(network, network.head.build_criterion(hyp, IMGSZ), case.precision)
    schedule = Schedule(hyp, EPOCH_COUNT, len(loader), BATCH_SIZE)
    train_step = TrainStep(model, schedule, TrainOptions(), distributed, new_class_ids=[1])
    train_step.runner = graphs.GraphRunner(device, graphs.create_recorder(device) if replays_graphs else None, model)
    return train_step, loader


def copy_state(train_step):
    """Return each part of the state that steps change, as one flat tensor."""
    optimizer_state = [tensor for group in train_step.optimizer.groups for tensor in group.state.values()]
    parts = {
        "weights": train_step.optimizer.parameters,
        "buffers": list(train_step.network.buffers()),
        "average": list(train_step.ema.network.parameters()),
        "optimizer": optimizer_state,
        "counters": [train_step.ema.update_count, train_step.scaler.scale.log2()],
    }
    return {name: torch.cat([tensor.detach().flatten().float() for tensor in part]) for name, part in parts.items()}


def run_steps(train_step, loader, epoch_count=EPOCH_COUNT):
    """Train, and return the change of each part of the state, and every batch's loss terms."""
    initial_state = copy_state(train_step)
    with isolate_torch_state(torch.device("cpu")):
        terms = [
            train_step(batch.images, batch.targets, epoch, index)
            for epoch in range(epoch_count)
            for index, batch in enumerate(loader.iterate_inputs(epoch))
        ]
    changes = {name: tensor - initial_state[name] for name, tensor in copy_state(train_step).items()}
    return changes | {"loss terms": torch.stack(terms)}


def list_captured_functions(train_step):
    return {key[0] for key in train_step.runner.graphs}
