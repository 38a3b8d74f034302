"""The batches of an epoch.

A sample's random numbers depend only on the seed, the epoch and the sample's position in the epoch. Any number of
workers or ranks, and a resumed run, therefore see the same data.
"""

import os
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from models.checkpoints.info import ModelInfo
from skyolo.options.train import TrainOptions
from skyolo.training.distributed import DistributedContext
from skyolo.training.hyp import Hyp
from skyolo.training.image_cache import TrainingImages
from utils.core.console import create_progress_bar, log
from utils.core.runtime import prefetch_map
from utils.core.types import Array, Size
from utils.structures.targets import Targets, build_class_mask
from utils.transforms.augmentations import AugmentationSampler, BatchSizes, SampleRequest
from utils.transforms.device_cache import DeviceImageCache, StagedImages
from utils.transforms.image import round_up
from utils.transforms.image_cache import MapFunction
from utils.transforms.params import MOSAIC_IMAGE_COUNT, AugmentationParams, list_image_indices
from utils.transforms.render import PackedImages, render_batch, render_images
from utils.transforms.upload import upload_tensors

# Independent streams of random numbers. Their values are part of each seed.
IMAGE_ORDER_STREAM, BATCH_SIZES_STREAM, SAMPLE_STREAM, BATCH_ORDER_STREAM = range(4)
MULTI_SCALE_RANGE = (0.5, 1.5)
MIN_CLASS_ERROR = 0.1  # of 1 - AP, so that the images of a perfectly detected class are still drawn

Images = TypeVar("Images", bound=Tensor | PackedImages)


@dataclass(frozen=True)
class Batch(Generic[Images]):
    """One rank's input to a training step."""

    images: Images
    """Once rendered, (batch, channels, height, width) float32 in 0-1."""
    targets: Targets
    indices: list[int]
    """The index of each sample's main image."""


class EpochPlan(NamedTuple):
    """What the batches of an epoch share."""

    epoch: int
    image_order: Array
    """The index of the main image at each position of the epoch."""
    partner_indices: dict[tuple[int, ...] | None, Array]
    """The part of `image_order` that has each value of `Sample.labeled_class_ids`."""


class BatchPlan(NamedTuple):
    """A `Batch` before any pixel is read."""

    params: list[AugmentationParams]
    size: Size
    targets: Targets
    indices: list[int]


@dataclass(kw_only=True)
class Loader:
    """Draws and reads one rank's batches."""

    images: TrainingImages
    sampler: AugmentationSampler
    batch_size: int
    """Summed over the ranks."""
    class_count: int
    stride: int
    """The network's largest stride, in pixels. Each batch's width and height are multiples of it."""
    distributed: DistributedContext
    seed: int = 0
    worker_count: int = 0
    """The number of threads that read images. With 0, the caller's thread reads them."""
    rect: bool = False
    multi_scale: bool = False
    device_cache: DeviceImageCache | None = field(default=None, init=False)
    """What an accelerator renders from. Without one, OpenCV renders on the host."""

    def __len__(self) -> int:
        """A last batch that is too small to give each rank an image joins the previous one."""
        full_batch_count, remainder = divmod(len(self.images), self.batch_size)
        return max(full_batch_count + (remainder >= self.distributed.world_size), 1)

    def create_device_cache(self, max_resident_bytes: int) -> None:
        """Render on the device from now on, and keep as many images there as `max_resident_bytes` allows."""
        config, device = self.sampler.config, self.distributed.device
        max_sample_count = self.batch_size // self.distributed.world_size + 1  # see `__len__`
        image_count = max_sample_count * (MOSAIC_IMAGE_COUNT if config.mosaic else 1) * (2 if config.mixup else 1)
        cache = DeviceImageCache(self.images, self.images.sizes, image_count, max_resident_bytes, device)
        if cache.resident_count:
            loaded_images = cache.load_resident_images(self.worker_count)
            for _ in create_progress_bar(loaded_images, total=cache.resident_count, desc=f"Caching on {device}"):
                pass
            log.info(
                f"{cache.resident_count:,} of {len(self.images):,} training images stay on {device} "
                f"({cache.buffer.nbytes / 1e9:.2f} GB)."
            )
        self.device_cache = cache

    def iterate_epoch(self, epoch: int, image_weights: Array | None = None) -> Generator[Batch[Tensor], None, None]:
        """Like `iterate_inputs`, but each batch is rendered and on the device."""
        with closing(self.iterate_inputs(epoch, image_weights)) as batches:
            yield from map(self.render_inputs, batches)

    def render_inputs(self, batch: Batch[Tensor | PackedImages]) -> Batch[Tensor]:
        """Return the latest `batch` of `iterate_inputs`, rendered and on the device."""
        images, targets = upload_tensors((batch.images, batch.targets), self.distributed.device)
        return Batch(render_images(images), targets, batch.indices)

    def iterate_inputs(
        self, epoch: int, image_weights: Array | None = None
    ) -> Generator[Batch[Tensor | PackedImages], None, None]:
        """Yield the batches of `epoch`, on the host. Packed images must be rendered before the next batch is taken.

        With (n,) `image_weights`, images are drawn with replacement, in proportion.
        """
        if self.device_cache is None and self.distributed.device.type != "cpu":
            self.create_device_cache(max_resident_bytes=0)
        epoch_plan, device_cache = self._plan_epoch(epoch, image_weights), self.device_cache
        with ThreadPoolExecutor(max(self.worker_count, 1)) as pool:
            map_function: MapFunction = pool.map if self.worker_count else map
            if device_cache is None:  # with no prefetching, which would only take cores from the training step
                yield from map(partial(self._render_batch, epoch_plan, map_function), self._split_positions(epoch))
                return
            pack_batch = partial(self._pack_batch, epoch_plan, device_cache, map_function)
            batches = prefetch_map(pack_batch, enumerate(self._split_positions(epoch)), min(self.worker_count, 1))
            with closing(batches):
                for batch, staged_images in batches:
                    device_cache.upload_images(staged_images)
                    yield batch

    def _render_batch(
        self, epoch_plan: EpochPlan, map_function: MapFunction, positions: Array
    ) -> Batch[Tensor | PackedImages]:
        params, size, targets, indices = self._plan_batch(epoch_plan, positions)
        batch_cache = self.images.prefetch_images(list_image_indices(params), map_function)
        return Batch(render_batch(params, batch_cache, size), targets, indices)

    def _pack_batch(
        self, epoch_plan: EpochPlan, cache: DeviceImageCache, map_function: MapFunction, item: tuple[int, Array]
    ) -> tuple[Batch[Tensor | PackedImages], StagedImages]:
        batch_index, positions = item
        params, size, targets, indices = self._plan_batch(epoch_plan, positions)
        staged_images = cache.stage_images(list_image_indices(params), batch_index, map_function)
        images = PackedImages.from_params(params, size, cache, staged_images.addresses)
        return Batch(images, targets, indices), staged_images

    def _plan_epoch(self, epoch: int, image_weights: Array | None) -> EpochPlan:
        """A sample joins only images that label the same classes, so that one class mask holds for all of it."""
        image_order = self._draw_image_order(epoch, image_weights)
        groups: dict[tuple[int, ...] | None, list[int]] = {}
        for index in image_order.tolist():
            groups.setdefault(self.images.samples[index].labeled_class_ids, []).append(index)
        return EpochPlan(epoch, image_order, {class_ids: np.array(indices) for class_ids, indices in groups.items()})

    def _plan_batch(self, epoch_plan: EpochPlan, positions: Array) -> BatchPlan:
        """Draw this rank's samples of the batch that occupies `positions` of the epoch's image order."""
        epoch, image_order, partner_indices = epoch_plan
        sizes = self._draw_sizes(image_order[positions], self._create_rng(BATCH_SIZES_STREAM, epoch, positions[0]))
        local_positions = positions[self.distributed.rank :: self.distributed.world_size]
        indices = image_order[local_positions].tolist()
        labeled_class_ids = [self.images.samples[index].labeled_class_ids for index in indices]
        requests = [
            SampleRequest(index, partner_indices[class_ids], self._create_rng(SAMPLE_STREAM, epoch, position))
            for index, class_ids, position in zip(indices, labeled_class_ids, local_positions.tolist(), strict=True)
        ]
        params, labels, sample_indices = self.sampler.draw_batch(requests, sizes)
        targets = Targets.from_batch(
            labels,
            np.bincount(sample_indices, minlength=len(indices)),
            build_class_mask(labeled_class_ids, self.class_count),
            minimizes_shapes=self.device_cache is not None,
        )
        return BatchPlan(params, sizes.output_size, targets, indices)

    def _create_rng(self, stream: int, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, *keys])

    def _draw_image_order(self, epoch: int, image_weights: Array | None) -> Array:
        """Return the index of the main image at each position of `epoch`."""
        image_sizes, rng = self.images.sizes, self._create_rng(IMAGE_ORDER_STREAM, epoch)
        image_count = len(image_sizes)
        if self.rect:
            aspect_ratios = np.array([height / width for width, height in image_sizes])
            return np.lexsort((rng.permutation(image_count), aspect_ratios))  # ties are broken at random
        if image_weights is None:
            return rng.permutation(image_count)
        return rng.choice(image_count, image_count, p=image_weights / image_weights.sum())

    def _split_positions(self, epoch: int) -> list[Array]:
        """Return each batch's positions in the epoch's image order."""
        batch_starts = np.arange(1, len(self)) * self.batch_size
        batches = np.split(np.arange(len(self.images)), batch_starts)
        if not self.rect:
            return batches
        # The images are sorted by aspect ratio, so the batches are shuffled instead.
        return [batches[index] for index in self._create_rng(BATCH_ORDER_STREAM, epoch).permutation(len(batches))]

    def _draw_sizes(self, image_indices: Array, rng: np.random.Generator) -> BatchSizes:
        width = height = self.sampler.imgsz
        if self.rect:
            width, height = np.max([self.images.sizes[index] for index in image_indices], 0)
        width, height = round_up(width, self.stride), round_up(height, self.stride)
        factor = rng.uniform(*MULTI_SCALE_RANGE) if self.multi_scale else 1
        output_size = round_up(width * factor, self.stride), round_up(height * factor, self.stride)
        return BatchSizes(frame_size=(width, height), output_size=output_size)


def build_loader(
    images: TrainingImages,
    hyp: Hyp,
    info: ModelInfo,
    batch_size: int,
    options: TrainOptions,
    distributed: DistributedContext,
) -> Loader:
    """Return this rank's loader. `batch_size` is summed over the ranks."""
    return Loader(
        images=images,
        sampler=AugmentationSampler(images, hyp, info.imgsz),
        batch_size=batch_size,
        class_count=len(info.names),
        stride=info.stride,
        distributed=distributed,
        seed=options.seed,
        worker_count=min(options.workers, os.cpu_count() or 1),
        rect=options.rect,
        multi_scale=options.multi_scale,
    )


def compute_image_weights(class_ids: Sequence[Array], class_scores: Array) -> Array:
    """Return each image's probability for --image-weights, from its labels' `class_ids` and each class's AP (0-1).

    Images of rare, poorly detected classes are drawn more often. Background images keep their fraction of the draws.
    """
    label_counts = np.bincount(np.concatenate(class_ids), minlength=len(class_scores))
    class_weights = np.maximum(1 - class_scores, MIN_CLASS_ERROR) ** 2 / label_counts.clip(min=1)
    weights = np.array([class_weights[image_class_ids].sum() for image_class_ids in class_ids])
    is_background = weights == 0
    weights[is_background] = weights[~is_background].mean()
    return weights / weights.sum()
