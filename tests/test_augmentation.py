"""Augmented labels follow their pixels, and both resampling kernels render the same batch."""

import colorsys
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import pytest
import torch
from shapely import Polygon, box

from utils.structures.boxes import Boxes
from utils.structures.labels import Labels
from utils.structures.rotated_boxes import RotatedBoxes
from utils.structures.targets import Targets
from utils.transforms import matrices
from utils.transforms.augmentations import AugmentationSampler, BatchSizes, SampleRequest
from utils.transforms.color import ColorTensors, jitter_color
from utils.transforms.config import AugmentationConfig
from utils.transforms.device_cache import DeviceImageCache
from utils.transforms.image_cache import MemoryImageCache
from utils.transforms.labels import plan_copy_paste, warp_labels
from utils.transforms.params import AugmentationParams, ColorGains, Placement, WarpSpec, list_image_indices
from utils.transforms.render import PackedImages, render_batch, render_images
from utils.transforms.upload import upload_tensors

CPU, META = torch.device("cpu"), torch.device("meta")
SIZE = (128, 128)
NO_COLOR_JITTER = {"hsv_h": 0, "hsv_s": 0, "hsv_v": 0}
NO_WARP = {"mosaic": 0, "scale": 0, "translate": 0, "fliplr": 0}
KERNELS = ["opencv", "tensor"]


class FakeImages:
    """Images and their labels, which are already at network scale."""

    def __init__(self, images, labels):
        self.cache, self.labels = MemoryImageCache(dict(enumerate(images))), labels
        self.sizes = [image.shape[1::-1] for image in images]

    def get_labels(self, index):
        return self.labels


def label_outlines(outlines, box_type=Boxes):
    corners = np.array(outlines, float).reshape(-1, 4, 2)
    labels = Labels.from_boxes(box_type.from_corners(corners), 0)
    return replace(labels, corners=corners, has_outline=np.ones(len(corners), bool))


def draw_object(values, box_type=Boxes, has_outline=True):
    """Return one 128 x 80 image of a red rectangle, given by the 5 `values` of a rotated box."""
    rectangle = RotatedBoxes(values)
    rows, columns = np.mgrid[:80, :128]
    pixel_boxes = Boxes(np.stack([columns, rows, columns + 1, rows + 1], 2))
    image = np.zeros((80, 128, 3), np.uint8)
    image[..., 0] = (255 * rectangle.compute_intersection(pixel_boxes)).round().reshape(80, 128)
    labels = label_outlines(rectangle.corners, box_type)
    return FakeImages([image], labels if has_outline else Labels.from_boxes(labels.boxes, 0))


def generate_textures(channel_count=3):
    """Return smooth random images of several sizes, one of them larger than `SIZE`."""
    rng = np.random.default_rng(0)
    images = [
        np.dstack([cv2.resize(rng.integers(0, 256, (9, 9), np.uint8), size) for _ in range(channel_count)])
        for size in [(128, 80), (70, 128), (140, 135), (31, 45)]
    ]
    return FakeImages(images, label_outlines([[(2, 4), (20, 9), (25, 30), (4, 26)]]))


class DrawnSample(NamedTuple):
    params: AugmentationParams
    labels: Labels


def draw_samples(images, count=8, frame_size=SIZE, output_size=SIZE, **config):
    sampler, indices = AugmentationSampler(images, AugmentationConfig(**config), SIZE[0]), np.arange(len(images.sizes))
    requests = [SampleRequest(seed % len(indices), indices, np.random.default_rng(seed)) for seed in range(count)]
    batch = sampler.draw_batch(requests, BatchSizes(frame_size, output_size))
    return [DrawnSample(batch.params[index], batch.labels[batch.sample_indices == index]) for index in range(count)]


def warp_once(labels, matrix, scale_factor=1):
    return warp_labels(labels, np.array([SIZE]), matrix[None], np.array([scale_factor]), SIZE)[0]


def render_on_device(batch_params, source, size=SIZE, device=CPU, max_resident_bytes=0):
    sizes = [image.shape[1::-1] for image in source.images.values()]
    cache = DeviceImageCache(source, sizes, len(sizes), max_resident_bytes, device)
    list(cache.load_resident_images(0))
    staged = cache.stage_images(list_image_indices(batch_params), 1, map)
    cache.upload_images(staged)
    return render_images(upload_tensors(PackedImages.from_params(batch_params, size, cache, staged.addresses), device))


def render_pixels(batch_params, cache, kernel, size=SIZE):
    """Return (batch, height, width, channels) floats in 0-255."""
    render = render_on_device if kernel == "tensor" else render_batch
    return render(batch_params, cache, size).permute(0, 2, 3, 1).numpy() * 255


def find_objects(pixels, box_type):
    """Return the box around each connected region of red pixels."""
    count, regions = cv2.connectedComponents((pixels[..., 0] - pixels[..., 1] > 127).astype(np.uint8))
    boxes = []
    for region_id in range(1, count):
        centers = cv2.convexHull(np.argwhere(region_id == regions.T)).reshape(1, -1, 2) + 0.5
        boxes.append(box_type.from_corners(np.tile(centers, (1, 2, 1))).expand(0.5 if box_type is Boxes else 0.1))
    return box_type.concatenate(boxes)


def compute_distances(box, boxes):
    """Return the largest distance, along x or y, from a corner of `box` to the nearest corner of each of `boxes`."""
    offsets = box.corners[:, :, None] - boxes.corners[:, None]
    return np.abs(offsets).max(3).min(2).max(1)


def check_labels_match_objects(labels, pixels, box_type, tolerance, checks_cut_objects):
    """Check both ways that labels and rendered objects coincide, and return the number of labels checked."""
    objects, interior = find_objects(pixels, box_type), Boxes.from_size(pixels.shape[1::-1]).expand(-2)
    boxes, all_objects = labels.boxes, objects
    if not checks_cut_objects:
        boxes, objects = (each[each.compute_ioa(interior) > 0.999] for each in (boxes, objects))
    for index in range(len(boxes)):
        assert compute_distances(boxes[[index]], all_objects).min() <= tolerance, "a label misses its object"
    for index in np.flatnonzero(objects.sizes.min(1) > 6):  # slivers are unlabeled by design
        assert compute_distances(objects[[index]], labels.boxes).min(initial=99) <= tolerance, "an object has no label"
    return len(boxes)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(
    ("config", "frame_size", "output_size"),
    [
        ({"flipud": 0.5, "transpose": 0.5}, SIZE, SIZE),
        ({"mosaic": 0, "transpose": 1}, (128, 96), (128, 96)),
        ({}, SIZE, (160, 192)),
    ],
)
def test_labels_and_objects_coincide(config, frame_size, output_size, kernel):
    images = draw_object([42, 30, 24, 30, 0], has_outline=False)
    samples = draw_samples(images, 16, frame_size, output_size, **config, **NO_COLOR_JITTER)
    batch = render_pixels([sample.params for sample in samples], images.cache, kernel, output_size)
    counts = [
        check_labels_match_objects(sample.labels, pixels, Boxes, tolerance=0.8, checks_cut_objects=True)
        for sample, pixels in zip(samples, batch, strict=True)
    ]
    assert sum(counts) >= 16


@pytest.mark.parametrize("box_type", [Boxes, RotatedBoxes])
@pytest.mark.parametrize(
    "config",
    [{"mosaic": 0, "flipud": 0.5, "transpose": 0.5}, {"translate": 0}, {"mosaic": 0, "shear": 2, "perspective": 2e-4}],
)
def test_outlined_objects_keep_tight_boxes_under_rotation(box_type, config):
    images = draw_object([70, 40, 40, 12, 0.6], box_type)
    samples = draw_samples(images, 24, degrees=180, scale=0.1, **config, **NO_COLOR_JITTER)
    batch = render_pixels([sample.params for sample in samples], images.cache, "opencv")
    counts = [
        check_labels_match_objects(sample.labels, pixels, box_type, tolerance=2, checks_cut_objects=False)
        for sample, pixels in zip(samples, batch, strict=True)
    ]
    assert sum(counts) >= 8 and all(type(sample.labels.boxes) is box_type for sample in samples)


def find_visible_parts(warp, rectangle):
    """Return, by shapely, each whole object of `warp` and its part inside the canvas and the frame."""

    def warp_points(points):
        return Polygon(cv2.perspectiveTransform(np.array(points, float)[None], warp.matrix)[0])

    outlines = [rectangle + placement.window[:2] for placement in warp.placements]
    outlines += [outline * (-1, 1) + (warp.canvas_size[0], 0) for outline in warp.copied_outlines]
    canvas = warp_points(Boxes.from_size(warp.canvas_size).corners[0])
    return [(whole, whole & canvas, whole & canvas & box(0, 0, *SIZE)) for whole in map(warp_points, outlines)]


@pytest.mark.parametrize("config", [{}, {"mosaic": 0, "translate": 0.5}, {"copy_paste": 0.7, "mixup": 0.5, "shear": 8}])
def test_an_oriented_label_is_the_rectangle_around_its_objects_visible_part(config):
    images = draw_object([70, 40, 44, 12, 0.6], RotatedBoxes)
    cut_count, whole_count = 0, 0
    for params, labels in draw_samples(images, 32, degrees=180, flipud=0.5, transpose=0.5, **config):
        unmatched = [Polygon(corners) for corners in labels.boxes.corners]
        parts = [part for warp in params.warps for part in find_visible_parts(warp, images.labels.corners[0])]
        for whole, on_canvas, visible in parts:
            label = min(unmatched, key=lambda polygon: (polygon ^ visible).area, default=None)
            if visible.is_empty or label is None or not label.buffer(1e-6).covers(visible):
                assert visible.area <= 0.15 * whole.area, "a visible object has no label"
                continue
            unmatched.remove(label)
            assert whole.minimum_rotated_rectangle.buffer(1e-6).covers(label), "a label has the wrong angle"
            if on_canvas.area > 0.999 * whole.area and "shear" not in config:
                sides = np.array(label.exterior.coords)
                gaps = [Polygon(sides[[i, i + 1, i + 1]]).exterior.distance(visible) for i in range(4)]
                assert max(gaps) < 1e-6, "a side of a label does not touch its object"
            cut_count += visible.area < 0.9 * whole.area
            whole_count += visible.area > 0.999 * whole.area
        assert not unmatched, "a label has no object"
    assert cut_count >= 5 and whole_count >= 5


@pytest.mark.parametrize("box_type", [Boxes, RotatedBoxes])
def test_a_batch_with_no_label_keeps_its_box_type(box_type):
    images = FakeImages([np.zeros((80, 128, 3), np.uint8)], label_outlines([], box_type))
    samples = draw_samples(images, 2, degrees=180, copy_paste=1, mixup=1)
    assert Targets.from_labels([sample.labels for sample in samples]).boxes.shape == (2, 8, box_type.column_count)


@pytest.mark.parametrize("box_type", [Boxes, RotatedBoxes])
def test_a_box_stays_clipped_where_its_outline_leaves_the_crop(box_type):
    labels = label_outlines([[(-50, 10), (30, 10), (30, 20), (-50, 20)]], box_type)
    in_crop = labels.with_boxes(labels.boxes.clip(Boxes.from_size(SIZE))).translate((60, 0))
    warped = warp_once(in_crop, np.eye(3))
    np.testing.assert_allclose(warped.boxes.bounding_boxes.array, [[60, 10, 90, 20]], atol=1e-6)


def test_a_thin_diagonal_object_is_kept_when_rotation_shrinks_its_box():
    labels = label_outlines(RotatedBoxes([0, 0, 100, 1.5, np.pi / 4]).corners + 64)
    matrix = matrices.build_translation(64, 64) @ matrices.build_rotation(45, 1) @ matrices.build_translation(-64, -64)
    np.testing.assert_allclose(warp_once(labels, matrix).boxes.sizes, [[100, 1.5]])


def test_an_outline_that_crosses_the_perspective_horizon_keeps_its_box():
    labels = label_outlines([[(-3000, 10), (30, 10), (30, 20), (-3000, 20)]]).with_boxes(Boxes([0, 10, 30, 20]))
    warped = warp_once(labels, matrices.build_perspective(0.001, 0))
    np.testing.assert_allclose(warped.boxes.array, [[0, 10, 30, 20]], atol=1)


def test_slivers_of_larger_objects_are_dropped():
    images = FakeImages([np.zeros((128, 128, 3), np.uint8)], Labels.from_boxes(Boxes([0, 0, 8, 8]), 0))
    samples = draw_samples(images, 60, **NO_WARP | {"translate": 0.06})
    assert 2 < Labels.concatenate([sample.labels for sample in samples]).boxes.sizes.min() < 3


def test_an_object_outside_the_canvas_leaves_no_box_when_rotated():
    labels = Labels.from_boxes(Boxes([-40, 50, -10, 90]), 0)
    matrix = matrices.build_translation(20, 20) @ matrices.build_rotation(45, 0.5)
    assert not len(warp_once(labels, matrix, 0.5))


@pytest.mark.parametrize("kernel", KERNELS)
def test_pasted_copies_and_their_labels_coincide(kernel):
    images = draw_object([90, 50, 12, 14, 0])
    samples = draw_samples(images, 16, copy_paste=1, scale=0, **NO_COLOR_JITTER)
    batch = render_pixels([sample.params for sample in samples], images.cache, kernel)
    copy_count = 0
    for sample, pixels in zip(samples, batch, strict=True):
        boxes = sample.labels.boxes.expand(2)
        if sum((boxes[[index]].compute_iou(boxes) > 0).sum() for index in range(len(boxes))) == len(boxes):
            # No objects touch. OpenCV fills an outline's boundary too, which adds a pixel.
            check_labels_match_objects(sample.labels, pixels, Boxes, tolerance=1.6, checks_cut_objects=True)
            copy_count += len(sample.params.warps[0].copied_outlines)
    assert copy_count >= 16


@pytest.mark.parametrize("box_type", [Boxes, RotatedBoxes])
def test_only_selected_outlined_objects_are_copied_to_free_positions(box_type):
    free, unselected, without_outline = [10, 0, 30, 10], [10, 20, 30, 30], [10, 40, 30, 50]
    mutually_occluding = [[10, 60, 30, 70], [100, 60, 120, 70]]
    labels = label_outlines(Boxes([free, unselected, without_outline, *mutually_occluding]).corners, box_type)
    labels = replace(labels, has_outline=np.arange(5) != 2)
    assert plan_copy_paste(labels, np.arange(5) != 1, np.arange(5), SIZE)[0].tolist() == [0, 3, 4]  # on five canvases
    source_indices, copies = plan_copy_paste(labels, np.arange(5) != 1, np.zeros(5, int), SIZE)
    assert source_indices.tolist() == [0]
    np.testing.assert_allclose(copies.boxes.bounding_boxes.array, [[98, 0, 118, 10]], atol=1e-6)


def test_the_tensor_kernel_pastes_the_union_of_concave_and_overlapping_outlines():
    concave, counterclockwise = [(5, 5), (50, 21.3), (5, 40), (25, 22)], [(30, 2), (31, 70), (45.2, 66), (44, 3)]
    outlines = np.array([concave, counterclockwise, [(-20, 100), (9, 90), (12.1, 150), (-9, 140)]])
    image = np.zeros((128, 128, 3), np.uint8)
    image[:, :64] = 255
    warp = WarpSpec(SIZE, [Placement(0, (0, 0, 128, 128))], outlines, np.eye(3))
    (pixels,) = render_pixels(
        [AugmentationParams([warp], 0, ColorGains(0, 1, 1))], MemoryImageCache({0: image}), "tensor"
    )
    polygons = outlines.astype(np.float32)
    for x, y in np.ndindex(64, 128):
        depth = max(cv2.pointPolygonTest(polygon, (x + 0.5, y + 0.5), measureDist=True) for polygon in polygons)
        assert abs(depth) < 1e-3 or (pixels[y, 127 - x, 0] > 127) == (depth > 0)


@pytest.mark.parametrize("kernel", KERNELS)
def test_mixup_blends_two_warps_by_their_weights(kernel):
    cache = MemoryImageCache({index: np.full((8, 8, 3), value, np.uint8) for index, value in enumerate([200, 40])})
    bright, dark = (WarpSpec((8, 8), [Placement(i, (0, 0, 8, 8))], np.zeros((0, 4, 2)), np.eye(3)) for i in range(2))
    unchanged = ColorGains(0, 1, 1)
    batch_params = [AugmentationParams([dark], 0, unchanged), AugmentationParams([bright, dark], 0.25, unchanged)]
    plain, blended = render_pixels(batch_params, cache, kernel, (8, 8))
    np.testing.assert_allclose(plain, 40, atol=0.01)
    np.testing.assert_allclose(blended, 160, atol=0.01)


def test_a_mixup_sample_has_the_labels_of_both_mosaics():
    images = draw_object([64, 40, 20, 20, 0])
    for params, labels in draw_samples(images, mixup=1, scale=0, **NO_COLOR_JITTER):
        assert len(params.warps) == 2 and 0.25 < params.mixup_weight < 0.75
        unmixed = [AugmentationParams([warp], 0, params.color_gains) for warp in params.warps]
        objects = Boxes.concatenate(
            [find_objects(each, Boxes) for each in render_pixels(unmixed, images.cache, "opencv")]
        )
        for index in np.flatnonzero(objects.sizes.min(1) > 6):
            assert compute_distances(objects[[index]], labels.boxes).min(initial=99) < 1


@pytest.mark.parametrize("channel_count", [1, 3, 6])
@pytest.mark.parametrize("config", [{"mixup": 0.5, "transpose": 0.5}, {"degrees": 20, "perspective": 5e-4}])
def test_both_kernels_agree(channel_count, config):
    images = generate_textures(channel_count)
    batch_params = [sample.params for sample in draw_samples(images, 12, SIZE, (96, 160), mosaic=0.6, **config)]
    expected, actual = (render_pixels(batch_params, images.cache, kernel, (96, 160)) for kernel in KERNELS)
    errors = np.abs(actual - expected)  # OpenCV rounds to 8 bits, and in some versions to 1/32 of a pixel
    assert errors.max() < 8 and errors.mean() < 0.4


@pytest.mark.parametrize("max_resident_bytes", [60_000, 10**6], ids=["two images", "all images"])
def test_resident_and_streamed_images_render_alike(max_resident_bytes):
    images = generate_textures()
    batch_params = [sample.params for sample in draw_samples(images, 4)]
    expected = render_on_device(batch_params, images.cache)
    assert torch.equal(render_on_device(batch_params, images.cache, max_resident_bytes=max_resident_bytes), expected)


def test_rendering_reads_no_value_from_the_device():
    images = generate_textures()  # any such read fails on the meta device
    batch_params = [sample.params for sample in draw_samples(images, mosaic=0.7, mixup=0.5, copy_paste=1)]
    batch = render_on_device(batch_params, images.cache, (96, 64), META)
    assert (batch.device, batch.shape) == (META, (8, 3, 64, 96))
    assert batch.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("gains", [ColorGains(0, 1.6, 1.3), ColorGains(0, 0.4, 0.7), ColorGains(2 / 3, 1, 1)])
def test_color_jitter_agrees_with_hsv_conversion(gains):
    pixels = np.random.default_rng(0).integers(0, 256, (50, 3))
    expected = [
        colorsys.hsv_to_rgb((h + gains.hue / 2) % 1, min(s * gains.saturation, 1), min(v * gains.value, 1))
        for h, s, v in (colorsys.rgb_to_hsv(*pixel / 255) for pixel in pixels)
    ]
    actual = jitter_color(torch.tensor(pixels.T).float().reshape(1, 3, 5, 10), ColorTensors.from_gains([gains]))
    np.testing.assert_allclose(actual.reshape(3, 50).T, expected, atol=1e-4)
