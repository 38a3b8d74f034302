"""skyolo prune: a training job whose network loses channels before the first epoch."""

import copy
import itertools
import time
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

import torch

from models.checkpoints.checkpoint import Checkpoint
from models.flops import count_gflops, count_parameters
from models.spec import ModelSpec
from models.yolo import DetectionModel
from skyolo.jobs import get_project_directory
from skyolo.options.prune import PruneOptions
from skyolo.pruning.groups import find_channel_groups
from skyolo.pruning.reconstruction import refit_convolutions
from skyolo.pruning.selection import measure_importances, remove_channels, select_removed_channels
from skyolo.training.distributed import DistributedContext
from skyolo.training.job import TrainedRun, run_training
from skyolo.training.loader import Batch, Loader, build_loader
from skyolo.training.setup import TrainingSetup
from utils.core.console import log
from utils.core.errors import SkyoloError, import_optional

IMPORTANCE_IMAGE_COUNT = 128
REFIT_PIXEL_COUNT = 4_000_000
FIRST_EPOCH = 2_000_000  # the loader's random numbers differ from those of every training epoch


def prune(**kwargs: Any) -> TrainedRun:
    """Prune a model, and fine-tune it with the original as its teacher. Takes skyolo prune's flags as keywords."""
    options = PruneOptions.from_values(kwargs)
    values = {name: value for name, value in kwargs.items() if name != "flops_ratio"}
    values["project"] = get_project_directory(options, "prune")
    if options.resume:
        if "flops_ratio" in kwargs:
            raise SkyoloError("--resume continues a run that is already pruned. Leave out --flops-ratio.")
        return run_training(values)
    import_optional("torch_pruning", "prune")  # before the dataset is read
    return run_training(values | {"teacher": options.teacher or options.weights}, partial(_prune_network, options))


def _prune_network(options: PruneOptions, setup: TrainingSetup, distributed: DistributedContext) -> DetectionModel:
    """Prune `setup.network` on rank 0, and return the result on every rank."""

    def compute_checkpoint() -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        images, single_process = setup.data.images, DistributedContext(distributed.device)
        # One rank's batch size, which fits a device.
        batch_size = setup.batch_size // distributed.world_size
        loader = build_loader(images, setup.hyp, setup.info, batch_size, options, single_process)
        images.fill_cache(loader.worker_count)  # an uncached crop decodes its whole scene
        pruned = _prune_on_batches(setup, loader, options.flops_ratio)
        return pruned.spec.model_dump(mode="json"), pruned.cpu().state_dict()

    spec, weights = distributed.broadcast_object(compute_checkpoint)
    return Checkpoint(ModelSpec(**spec), weights, setup.info).build_model().train()


def _prune_on_batches(setup: TrainingSetup, loader: Loader, flops_ratio: float) -> DetectionModel:
    start_time, device, imgsz = time.perf_counter(), loader.distributed.device, setup.info.imgsz
    groups = find_channel_groups(setup.network)
    network = copy.deepcopy(setup.network).to(device, memory_format=torch.channels_last).eval()
    criterion = network.head.build_criterion(setup.hyp, imgsz).to(device)
    with closing(_iterate_batches(loader, min(IMPORTANCE_IMAGE_COUNT, len(setup.data.images)))) as batches:
        importances = measure_importances(network, criterion, groups, batches)
    removed_channels = select_removed_channels(network, groups, importances, flops_ratio)
    pruned, kept_outputs = remove_channels(network, groups, removed_channels)

    image_count = min(max(REFIT_PIXEL_COUNT // imgsz**2, 2), IMPORTANCE_IMAGE_COUNT)
    with closing(_iterate_batches(loader, image_count)) as batches:
        images = [batch.images for batch in batches]
    height, width = (min(each.shape[axis] for each in images) for axis in (2, 3))  # they differ with --rect
    sample = torch.cat([each[:, :, :height, :width] for each in images])[:image_count]
    refit_convolutions(pruned.to(device, memory_format=torch.channels_last).eval(), network, kept_outputs, sample)
    log.info(
        f"Pruned {len(kept_outputs)} convolutions in {time.perf_counter() - start_time:.1f} s: "
        f"{count_gflops(network, imgsz):.2f} to {count_gflops(pruned, imgsz):.2f} GFLOPs at {imgsz} px, "
        f"{count_parameters(network):,} to {count_parameters(pruned):,} parameters."
    )
    return pruned


def _iterate_batches(loader: Loader, image_count: int) -> Generator[Batch, None, None]:
    """Yield augmented training batches until they add up to `image_count` images."""
    for epoch in itertools.count(FIRST_EPOCH):
        with closing(loader.iterate_epoch(epoch)) as batches:
            for batch in batches:
                yield batch
                if (image_count := image_count - len(batch.images)) <= 0:
                    return
