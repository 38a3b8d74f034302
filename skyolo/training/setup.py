"""The state that a new run starts from: architecture, weights, recipe and batch size."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from models.checkpoints.checkpoint import Checkpoint, load_checkpoint
from models.checkpoints.info import ModelInfo
from models.checkpoints.releases import find_release_name, find_weights
from models.checkpoints.transfer import Transfer, build_model_for_channels
from models.flops import count_parameters
from models.spec import ModelSpec, load_spec
from models.yolo import DetectionModel
from skyolo.options.train import TrainOptions
from skyolo.training.batch_size import choose_batch_size
from skyolo.training.consistency import check_ranks_agree
from skyolo.training.data import TrainingData, choose_band_config, compute_label_sizes, load_training_data
from skyolo.training.distributed import DistributedContext
from skyolo.training.hyp import Hyp
from skyolo.training.initial_weights import (
    can_detect_classes,
    check_frozen_rows,
    match_dataset_classes,
    measure_training_map50,
    transfer_initial_weights,
)
from skyolo.training.loader import build_loader
from skyolo.training.recipe import adapt_recipe, choose_hyp, compute_retention, count_steps
from skyolo.training.scales import summarize_scales
from skyolo.training.step import list_frozen_rows
from skyolo.training.teachers import KeptClasses, find_kept_classes, load_teacher_checkpoint, slow_down_recipe
from skyolo.training.torch_state import seed_generators
from skyolo.training.warm_start import RowErrors, choose_step_count, run_warm_start
from utils.core.console import log
from utils.core.errors import SkyoloError, format_list
from utils.datasets.config import Dataset
from utils.transforms.image import round_up

DEFAULT_MODEL = "yolov5s.yaml"
ARCHITECTURE_KEYS = ("rows", "depth_multiple", "width_multiple", "activation", "module_settings", "pruned_widths")


@dataclass(frozen=True)
class TrainingSetup:
    """Everything that a `Trainer` needs besides the options."""

    network: DetectionModel
    info: ModelInfo
    data: TrainingData
    hyp: Hyp
    batch_size: int
    """Summed over the ranks."""
    initial_weights: dict[str, Tensor] | None = None
    """The transferred state, before the head's priors are fitted, if it already detects the dataset's classes."""
    new_class_ids: tuple[int, ...] = ()
    """The classes whose outputs were not transferred."""
    teacher: Checkpoint | None = None
    """The checkpoint of --teacher."""
    kept_classes: KeptClasses | None = None


NetworkPruner = Callable[[TrainingSetup, DistributedContext], DetectionModel]
"""Returns a narrower copy of a setup's network, which already holds the initial weights."""


def build_training_setup(
    options: TrainOptions, dataset: Dataset, distributed: DistributedContext, prune_network: NetworkPruner | None = None
) -> TrainingSetup:
    """Read `dataset`, choose the recipe, and build and initialize the network of a new run."""
    spec, pretrained = _load_spec_and_weights(options)
    if options.warm_start_steps and not pretrained:
        raise SkyoloError("--warm-start-steps needs initial weights, but this run starts from scratch. Give --weights.")
    teacher = load_teacher_checkpoint(options)
    spec = spec.with_values(box_type=options.box_type or spec.box_type)
    box_type = spec.box_type or "horizontal"
    origin = options.cfg or (pretrained.origin if pretrained else DEFAULT_MODEL)
    pretrained_info = pretrained.info if pretrained else None
    stride = DetectionModel(spec, origin).stride  # an invalid model is reported before a large dataset is read
    imgsz = _choose_imgsz(options, pretrained_info, stride)

    inherited_bands = pretrained_info.bands if pretrained_info and not options.cfg else None
    initial_band_config = pretrained_info.band_config if pretrained_info else None
    band_config = choose_band_config(dataset, spec.ch, options.bands or inherited_bands, initial_band_config)
    data = load_training_data(dataset, options, imgsz, band_config, pretrained_info, box_type)
    check_ranks_agree(distributed, data, pretrained, options, teacher)
    spec = spec.with_values(nc=len(data.names), ch=band_config.channels)
    batch_size = _resolve_batch_size(options, spec, imgsz, len(data.images), distributed)
    hyp = choose_hyp(options, spec, len(data.images), batch_size, pretrained is not None)

    seed_generators(options.seed, distributed.device)
    spec = spec.with_values(box_loss=hyp.box_loss, anchors=int(hyp.anchors or 0) or spec.anchors)
    network = DetectionModel(spec, origin)
    log.info(f"Model: {origin}, {count_parameters(network):,} parameters, {hyp.box_loss} box loss, {hyp.optimizer}")
    scale, scale_range = summarize_scales(data.images.scales)
    info = ModelInfo(
        names=data.names,
        stride=stride,
        imgsz=imgsz,
        scale=scale,
        scale_range=scale_range,
        gsd=data.images.gsd,
        box_type=box_type,
        **vars(band_config),
    )
    kept_classes = find_kept_classes(pretrained, data, options) if pretrained else None
    setup = TrainingSetup(network, info, data, hyp, batch_size, teacher=teacher, kept_classes=kept_classes)
    return _initialize_network(setup, pretrained, options, distributed, prune_network)


def _load_spec_and_weights(options: TrainOptions) -> tuple[ModelSpec, Checkpoint | None]:
    if options.weights:
        checkpoint = load_checkpoint(find_weights(options.weights))
        if checkpoint.refusal and not options.cfg:  # with --cfg, only its tensors are used
            raise SkyoloError(checkpoint.refusal)
        return load_spec(options.cfg) if options.cfg else checkpoint.spec, checkpoint
    spec = load_spec(options.cfg or DEFAULT_MODEL)
    if options.weights == "":
        return spec, None
    if (release := find_release_name(spec)) is None:
        log.info("No official COCO weights have this model's width, so training starts from scratch.")
        return spec, None
    try:
        checkpoint = load_checkpoint(find_weights(release))
    except SkyoloError as error:
        log.warning(f"{error} Training starts from scratch.")
        return spec, None
    log.info(f"Starting from YOLOv5's COCO weights, {release} (GPL-3.0). --weights '' starts from scratch.")
    return spec, checkpoint


def _choose_imgsz(options: TrainOptions, pretrained_info: ModelInfo | None, stride: int) -> int:
    imgsz = round_up(options.imgsz or (pretrained_info.imgsz if pretrained_info else 640), stride)
    if imgsz < 2 * stride:
        raise SkyoloError(f"--imgsz must be at least {2 * stride} for this model.")
    if options.imgsz not in (None, imgsz):
        log.info(f"--imgsz is rounded up to {imgsz}, a multiple of the model's stride.")
    return imgsz


def _resolve_batch_size(
    options: TrainOptions, spec: ModelSpec, imgsz: int, image_count: int, distributed: DistributedContext
) -> int:
    batch_size = options.batch_size
    if batch_size == -1:
        batch_size = distributed.broadcast_object(
            lambda: choose_batch_size(DetectionModel(spec), imgsz, image_count, distributed)
        )
    if min(batch_size, image_count) < distributed.world_size or batch_size % distributed.world_size:
        raise SkyoloError(
            f"--batch-size must be a positive multiple of {distributed.world_size}, with an image for each process."
        )
    return batch_size


def _initialize_network(
    setup: TrainingSetup,
    pretrained: Checkpoint | None,
    options: TrainOptions,
    distributed: DistributedContext,
    prune_network: NetworkPruner | None,
) -> TrainingSetup:
    """Transfer `pretrained` into `setup.network`, then adapt the recipe and the head's priors to what it detects."""
    network, data, hyp = setup.network, setup.data, setup.hyp
    is_extension = bool(setup.kept_classes and setup.kept_classes.is_extension)
    transfer = transfer_initial_weights(pretrained, network, data, hyp, options, is_extension) if pretrained else None
    check_frozen_rows(network, transfer, options.freeze)
    if pretrained and transfer:
        transfer = _warm_start_network(setup, pretrained, transfer, options, distributed)
    if prune_network:
        network = prune_network(setup, distributed)
    initial_map50, initial_weights = 0.0, None
    if pretrained and transfer and can_detect_classes(network, transfer, pretrained):
        initial_weights = copy.deepcopy(network.state_dict())
        initial_map50 = distributed.broadcast_object(
            lambda: measure_training_map50(network, setup.info, data.images, distributed.device)
        )
    if is_extension and not options.hyp:
        hyp = slow_down_recipe(hyp)
    elif pretrained and not options.hyp and not prune_network:  # a pruned network must change, at the full rate
        # Horizontal weights can score well on oriented labels, but have yet to learn every angle.
        proven_map50 = initial_map50 if (pretrained.spec.box_type or "horizontal") == network.head.box_type else 0.0
        hyp = adapt_recipe(hyp, proven_map50, len(data.images), options.epochs, setup.batch_size)
    if initial_weights:
        rate = "the --hyp file's" if options.hyp else f"{hyp.lr0 / setup.hyp.lr0:.0%} of the recipe's"
        log.info(f"The initial weights have mAP50 {initial_map50:.3f} on a train sample. The learning rate is {rate}.")
    step_count = count_steps(hyp, len(data.images), options.epochs, setup.batch_size)
    min_gain = 1.0 if is_extension else compute_retention(initial_map50, step_count)  # kept boxes need their priors
    _fit_head_priors(network, data, hyp, options, min_gain)
    new_class_ids = tuple(sorted(set(range(len(data.names))).difference(transfer.class_map))) if transfer else ()
    return replace(setup, network=network, hyp=hyp, initial_weights=initial_weights, new_class_ids=new_class_ids)


def _warm_start_network(
    setup: TrainingSetup, source: Checkpoint, transfer: Transfer, options: TrainOptions, distributed: DistributedContext
) -> Transfer:
    """If `setup.network` is not the model of `source`, run the warm start on rank 0. Return the updated `transfer`."""
    network, data, info = setup.network, setup.data, setup.info
    is_unchanged = all(getattr(network.spec, key) == getattr(source.spec, key) for key in ARCHITECTURE_KEYS)
    if options.warm_start_steps == 0 or (is_unchanged and transfer.has_predictors):
        if options.warm_start_steps:
            log.info("--warm-start-steps: the model is that of the initial weights, so no row needs any step.")
        return transfer
    try:
        teacher = build_model_for_channels(source, info.channels)
    except SkyoloError as error:
        log.warning(f"There is no warm start, because the model of the initial weights cannot be built: {error}")
        return transfer
    class_map = match_dataset_classes(source, data, options)
    model = RowErrors(copy.deepcopy(network), teacher, transfer, class_map)
    pixel_count = options.epochs * len(data.images) * info.imgsz**2
    step_count = options.warm_start_steps or choose_step_count(pixel_count, network.stride)

    def compute_state() -> dict[str, Tensor]:
        single_process = DistributedContext(distributed.device)
        loader = build_loader(data.images, setup.hyp, info, setup.batch_size, options, single_process)
        data.images.fill_cache(loader.worker_count)  # an uncached crop decodes its whole scene
        return run_warm_start(model, transfer, loader, step_count, list_frozen_rows(network, options.freeze))

    network.load_state_dict(distributed.broadcast_object(compute_state), strict=False)
    return replace(transfer, class_map=class_map, has_box_outputs=True) if model.prediction_loss else transfer


def _fit_head_priors(
    network: DetectionModel, data: TrainingData, hyp: Hyp, options: TrainOptions, min_gain: float
) -> None:
    """Call `Head.fit_priors`, unless --noautoanchor or --freeze forbids it."""
    head = network.head
    is_head_frozen = len(network.model) - 1 in list_frozen_rows(network, options.freeze)
    if not options.noautoanchor and not is_head_frozen:
        head.fit_priors(compute_label_sizes(data.images), hyp, np.random.default_rng(options.seed), min_gain)
    elif head.has_placeholder_priors:
        flag = "--noautoanchor" if options.noautoanchor else "--freeze includes the head"
        raise SkyoloError(
            f"{flag}: this model gives only a count of {format_list(head.prior_names)}, so they must be fitted."
        )
