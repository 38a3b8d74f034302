"""An epoch's batches depend only on the seed and the epoch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from skyolo.training.distributed import DistributedContext
from skyolo.training.hyp import Hyp
from skyolo.training.image_cache import TrainingImages
from skyolo.training.loader import Loader, compute_image_weights
from tests.helpers import draw_boxes, make_labels, write_file
from utils.datasets.crops import cut_crops
from utils.datasets.split import Sample
from utils.io.imagery.bands import BandConfig
from utils.structures.boxes import Boxes
from utils.transforms.augmentations import AugmentationSampler

CPU = torch.device("cpu")
NO_AUGMENTATION = Hyp(mosaic=0, scale=0, translate=0, fliplr=0, hsv_h=0, hsv_s=0, hsv_v=0)


def write_samples(count, size=(128, 80)):
    boxes = [[(20 + index, 10, 50, 30 + index)] for index in range(count)]
    paths = [write_file(f"{size}-{index}.png", draw_boxes(size, boxes[index])) for index in range(count)]
    return [Sample(path, size, make_labels(box)) for path, box in zip(paths, boxes, strict=True)]


def create_loader(samples, hyp=None, scale=0.5, cache=None, distributed=None, **options):
    images = TrainingImages(samples, np.full((len(samples), 2), scale), BandConfig(), cache)
    images.fill_cache(2)
    return Loader(
        sampler=AugmentationSampler(images, hyp or Hyp(), 64),
        images=images,
        batch_size=4,
        class_count=3,
        stride=32,
        distributed=distributed or DistributedContext(CPU),
        **options,
    )


def get_boxes(batch, image_index):
    return Boxes.from_center_form(batch.targets.boxes[image_index, batch.targets.mask[image_index]].numpy()).array


@pytest.mark.parametrize("image_count", [8, 9, 11])
def test_ranks_partition_each_epoch(image_count):
    samples = write_samples(image_count)
    loaders = [create_loader(samples, distributed=DistributedContext(CPU, rank, 2)) for rank in range(2)]
    first, second = ([batch.indices for batch in loader.iterate_epoch(3)] for loader in loaders)
    assert sorted(index for batch in first + second for index in batch) == list(range(image_count))
    assert len(first) == len(second) == len(loaders[0]) and all(second)


@pytest.mark.parametrize(
    "options", [{"worker_count": 3}, {"worker_count": 1, "cache": "disk"}, {"cache": "ram"}], ids=str
)
def test_workers_and_caches_change_no_batch(options):
    samples, hyp = write_samples(9), Hyp(mixup=0.5)
    loaders = create_loader(samples, hyp, multi_scale=True), create_loader(samples, hyp, multi_scale=True, **options)
    for expected, actual in zip(*(loader.iterate_epoch(1) for loader in loaders), strict=True):
        assert torch.equal(expected.images, actual.images) and torch.equal(expected.targets.boxes, actual.targets.boxes)


@pytest.mark.parametrize(("max_resident_bytes", "resident_count"), [(0, 0), (40_000, 5), (10**6, 9)])
def test_a_device_cache_gives_the_hosts_batches(max_resident_bytes, resident_count):
    samples, hyp = write_samples(9), Hyp(mixup=0.5)
    host_loader, loader = create_loader(samples, hyp), create_loader(samples, hyp, worker_count=2)
    loader.create_device_cache(max_resident_bytes)
    assert loader.device_cache.resident_count == resident_count and not loader.images._ram_images.keys() - {0}
    for epoch in range(2):  # of three batches, so the second epoch starts in the slot that was used last
        for expected, actual in zip(host_loader.iterate_epoch(epoch), loader.iterate_epoch(epoch), strict=True):
            torch.testing.assert_close(actual.images, expected.images, atol=0.04, rtol=0)
            assert torch.equal(*(each.boxes[each.mask] for each in (actual.targets, expected.targets)))


def test_a_sample_joins_only_images_that_label_the_same_classes():
    groups = [((0,), 0), ((1, 2), 1), (None, 2)] * 4
    samples = [
        replace(sample, labels=make_labels(sample.labels.boxes.array, class_id), labeled_class_ids=labeled_class_ids)
        for sample, (labeled_class_ids, class_id) in zip(write_samples(12), groups, strict=True)
    ]
    expected_masks = [[True, False, False], [False, True, True], [True, True, True]]
    for batch in create_loader(samples, Hyp(mixup=1)).iterate_epoch(0):
        _, class_ids, mask, _, labeled_classes = batch.targets
        assert labeled_classes.tolist() == [expected_masks[index % 3] for index in batch.indices]
        assert [class_ids[row, mask[row]].unique().tolist() for row in range(4)] == [[i % 3] for i in batch.indices]
    assert next(create_loader(write_samples(4)).iterate_epoch(0)).targets.labeled_classes is None


def test_a_seed_gives_the_samples_that_it_gave_in_version_1():
    """An interrupted run of that version must resume on the same data."""
    hyp = Hyp(mixup=0.5, flipud=0.5, transpose=0.5, degrees=10, shear=2)
    batch = next(create_loader(write_samples(9), hyp, seed=0).iterate_epoch(2))
    assert batch.indices == [8, 7, 5, 6]
    assert batch.targets.mask.sum(1).tolist() == [6, 5, 2, 1]
    np.testing.assert_allclose(batch.images.mean((1, 2, 3)), [0.1553, 0.2113, 0.2359, 0.0872], atol=1e-3)
    np.testing.assert_allclose(get_boxes(batch, 0)[0], [37.38, 47.55, 45.23, 54.17], atol=0.01)


def test_the_crops_of_a_scene_show_their_labels():
    scene_boxes = [(20, 30, 60, 50), (230, 150, 290, 190)]
    scene = Sample(write_file("scene.png", draw_boxes((300, 200), scene_boxes)), (300, 200), make_labels(scene_boxes))
    crops = [crop for crop in cut_crops(scene, 128) if len(crop.labels)]
    assert len(crops) >= 2
    for batch in create_loader(crops, NO_AUGMENTATION).iterate_epoch(0):
        for index, image in enumerate(batch.images):
            points = (image[0] > 0.6).nonzero().flip(1)
            np.testing.assert_allclose(get_boxes(batch, index), [[*points.amin(0), *points.amax(0) + 1]], atol=0.6)


def test_thin_and_tiny_labels_reach_the_loss():
    boxes, under_one_pixel = [[10, 10, 11.2, 11.2], [2, 60, 62, 60.5], [30, 5, 31, 50]], [50, 50, 50.5, 50.5]
    sample = Sample(write_file("a.png", draw_boxes((64, 64), [])), (64, 64), make_labels([*boxes, under_one_pixel]))
    (batch,) = create_loader([sample], NO_AUGMENTATION, scale=1).iterate_epoch(0)
    np.testing.assert_allclose(get_boxes(batch, 0), boxes, atol=1e-4)


def test_rect_shuffles_batches_of_one_shape():
    samples = write_samples(12, (128, 64)) + write_samples(12, (64, 128))
    loader = create_loader(samples, Hyp(mosaic=0), rect=True)
    epochs = [[batch.indices for batch in loader.iterate_epoch(epoch)] for epoch in range(4)]
    for batches in epochs:
        assert sorted(np.ravel(batches)) == list(range(24))
        assert all(len({samples[index].size for index in batch}) == 1 for batch in batches)
    assert len({frozenset(batch) for batches in epochs for batch in batches}) > 18
    assert len({tuple(samples[batch[0]].size for batch in batches) for batches in epochs}) > 2
    assert {batch.images.shape[2:] for batch in loader.iterate_epoch(0)} == {(32, 64), (64, 32)}


def test_image_weights_keep_the_fraction_of_backgrounds():
    class_ids = [np.array(ids, int) for ids in ([0], [0], [1], [], [], [])]
    assert compute_image_weights(class_ids, np.zeros(2)) == pytest.approx([1 / 8, 1 / 8, 1 / 4, 1 / 6, 1 / 6, 1 / 6])
    weights = compute_image_weights(class_ids, np.array([1.0, 0]))
    assert weights[3:].sum() == pytest.approx(0.5) and 0.001 < weights[0] < 0.01


def test_only_cuda_gets_non_blocking_copies(monkeypatch):
    non_blocking_flags = []

    def record_flags(method):
        def record_call(*args, **kwargs):
            non_blocking_flags.append(kwargs.get("non_blocking", False))
            return method(*args, **kwargs)

        return record_call

    for name in ("to", "copy_"):
        monkeypatch.setattr(torch.Tensor, name, record_flags(getattr(torch.Tensor, name)))
    # The meta device takes the same path as MPS.
    (batch,) = create_loader(
        write_samples(4), distributed=DistributedContext(torch.device("meta")), worker_count=2
    ).iterate_epoch(0)
    assert batch.images.is_meta and len(non_blocking_flags) >= 4 and not any(non_blocking_flags)
