"""Neighbor search, NMS, tile grids and tile merging, on horizontal and rotated boxes."""

import itertools

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import BlobBackend, compute_naive_iou, draw_boxes, find_blobs, generate_random_boxes, sort_boxes
from tests.oracles import build_polygons, compute_iou_matrix, generate_lattice_detections
from utils.ops.neighbors import find_overlapping_pairs
from utils.ops.nms import batched_nms
from utils.ops.tile_grid import plan_grid
from utils.ops.tile_merge import filter_to_core, merge_tiles
from utils.structures.boxes import Boxes
from utils.structures.instances import Instances
from utils.structures.rotated_boxes import RotatedBoxes

SEEDS = st.integers(0, 10**6)


def compute_dense_ious(first, second):
    """Return the IoU matrix of two arrays of horizontal boxes."""
    extents = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    intersections = extents.clip(0).prod(2)
    first_areas, second_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second))
    return intersections / (first_areas[:, None] + second_areas - intersections)


def generate_rotated_boxes(rng, count, extent, max_size):
    center_form = Boxes(generate_random_boxes(rng, count, extent, max_size)).to_center_form()
    return RotatedBoxes(np.column_stack([center_form, rng.uniform(-np.pi, np.pi, count)]))


def assert_pairs_equal(first, second, ious, min_iou, rng):
    first_groups, second_groups = rng.integers(2, size=len(first)), rng.integers(2, size=len(second))
    rows, columns, overlaps = find_overlapping_pairs(first, first_groups, second, second_groups, min_iou)
    actual = np.zeros_like(ious)
    np.add.at(actual, (rows, columns), overlaps)  # a repeated pair would double its value
    expected = ious * (first_groups[:, None] == second_groups) * (ious >= min_iou)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def run_naive_nms(ious, scores, groups, iou_threshold):
    is_conflict, kept = (ious > iou_threshold) & (groups[:, None] == groups), []
    for index in np.argsort(-scores, kind="stable"):
        if not is_conflict[index, kept].any():
            kept.append(index)
    return kept


def merge_filtered_tiles(detections_by_tile, grid):
    filtered = {index: filter_to_core(detections, grid, index, 1) for index, detections in detections_by_tile.items()}
    return merge_tiles(filtered, grid, 1, 0.45)


@pytest.fixture
def comparison_counts(monkeypatch):
    """The number of pairs in each call of `Boxes.compute_intersection`."""
    counts, compute_intersection = [], Boxes.compute_intersection

    def count_and_compute(boxes, other):
        counts.append(len(boxes))
        return compute_intersection(boxes, other)

    monkeypatch.setattr(Boxes, "compute_intersection", count_and_compute)
    return counts


@given(SEEDS)
def test_iou_equals_the_formula(seed):
    boxes = generate_random_boxes(np.random.default_rng(seed), 10)
    expected = [compute_naive_iou(a, b) for a, b in zip(boxes, boxes[::-1], strict=True)]
    assert Boxes(boxes).compute_iou(Boxes(boxes[::-1])) == pytest.approx(expected)


def test_int32_boxes_of_a_large_scene_do_not_overflow():
    scene, half = (Boxes(np.array([0, 0, 70_000, height], np.int32)) for height in (70_000, 35_000))
    assert scene.areas.tolist() == [4.9e9]
    assert scene.compute_iou(half).tolist() == scene.compute_ioa(half).tolist() == [0.5]
    assert Boxes(scene.array.astype(np.float32)).areas.dtype == np.float32


@given(SEEDS, st.sampled_from([0, 0.1, 0.5, 0.9]), st.sampled_from([5, 300, 3000]), st.sampled_from([0, -1e3, 5e6]))
def test_neighbor_search_equals_the_dense_matrix(seed, min_iou, extent, offset):
    rng = np.random.default_rng(seed)
    first = generate_random_boxes(rng, 200, extent, 400) + offset
    unrelated = generate_random_boxes(rng, 100, extent, 400) + offset
    second = np.vstack([first + rng.normal(0, 0.2, first.shape), unrelated])
    assert_pairs_equal(Boxes(first), Boxes(second), compute_dense_ious(first, second), min_iou, rng)


@pytest.mark.parametrize("min_iou", [0, 0.1, 0.5, 0.8])
@pytest.mark.parametrize("count", [40, 300], ids=["dense", "indexed"])
def test_neighbor_search_on_rotated_boxes_equals_shapely(count, min_iou):
    rng = np.random.default_rng(count)
    first = generate_rotated_boxes(rng, count, 400, 150)
    second = RotatedBoxes(first.array + rng.normal(0, 1, first.array.shape) * (1, 1, 0, 0, 0.2))
    for other in (second, second.bounding_boxes):
        assert_pairs_equal(first, other, compute_iou_matrix(first, other), min_iou, rng)


def test_rotated_neighbors_are_found_when_their_bounding_boxes_differ_in_size():
    """These squares have an IoU of 0.69, although one's bounding box is only 0.65 times as wide as the other's."""
    diamonds = RotatedBoxes([[200 * index, 0, 70, 70, np.pi / 4] for index in range(200)])
    squares = RotatedBoxes([[200 * index, 0, 64, 64, 0] for index in range(200)])
    groups = np.zeros(len(squares), int)
    _, _, ious = find_overlapping_pairs(diamonds, groups, squares, groups, 0.68)
    assert ious == pytest.approx([0.69] * len(squares), abs=0.002)


@given(SEEDS, st.sampled_from([0, 1, 30, 1500]), st.sampled_from([0, 0.3, 0.6, 1]))
def test_nms_equals_the_greedy_loop(seed, count, iou_threshold):
    rng = np.random.default_rng(seed)
    boxes = generate_random_boxes(rng, count, 100)
    scores, groups = rng.random(count).round(2), rng.integers(2, size=count)
    expected = run_naive_nms(compute_dense_ious(boxes, boxes), scores, groups, iou_threshold)
    assert batched_nms(Boxes(boxes), scores, groups, iou_threshold).tolist() == expected


@pytest.mark.parametrize("count", [0, 1, 60, 700])
def test_nms_on_rotated_boxes_equals_the_greedy_loop_with_shapely(count):
    rng = np.random.default_rng(count)
    boxes = generate_rotated_boxes(rng, count, 8 * count**0.5, 50)
    scores, groups = rng.random(count).round(2), rng.integers(2, size=count)
    ious = compute_iou_matrix(boxes, boxes)
    for iou_threshold in (0.01, 0.2, 0.5):
        expected = run_naive_nms(ious, scores, groups, iou_threshold)
        assert batched_nms(boxes, scores, groups, iou_threshold).tolist() == expected


@pytest.mark.parametrize("offset", [7780, 5_000_000])
def test_nms_keeps_classes_apart_at_any_coordinates(offset):
    boxes = np.array([[100, 100, 120, 120]] * 2 + [[offset, offset, offset + 20, offset + 20]] * 2, float)
    assert len(batched_nms(Boxes(boxes), np.ones(4), np.array([0, 1, 1, 0]), 0.45)) == 4


def test_nms_does_not_compare_all_pairs_of_identical_boxes(comparison_counts):
    count = 100_000
    boxes = Boxes(np.tile([0.0, 0, 9, 9], (count, 1)))
    assert len(batched_nms(boxes, np.linspace(0, 1, count), np.zeros(count, int), 0.5)) == 1
    assert sum(comparison_counts) < 4 * count


def test_nms_does_not_depend_on_the_default_integer(monkeypatch):
    """NumPy 1 on Windows makes int32 where other platforms make int64."""
    arange = np.arange
    monkeypatch.setattr(np, "arange", lambda *limits, dtype=np.int32: arange(*limits, dtype=dtype))
    top_left = np.array(list(itertools.product(range(0, 1_000_000, 40_000), repeat=2)), np.int32)
    boxes = np.tile(np.hstack([top_left, top_left + 10]), (4, 1))  # each box twice in each of two groups
    groups = np.repeat(np.array([0, 4096, 0, 4096], np.int32), len(top_left))
    kept = batched_nms(Boxes(boxes), np.linspace(1, 0, len(boxes)), groups, 0.5)
    assert kept.tolist() == list(range(2 * len(top_left)))


@given(st.integers(1, 9000), st.integers(64, 1500), st.floats(0, 0.6), st.floats(0.1, 3), st.booleans())
def test_grids_cover_the_scene(length, tile_size, overlap_fraction, scale, even):
    overlap = min(int(tile_size * overlap_fraction), tile_size - 32)
    spans = plan_grid((length, 1), (tile_size, tile_size), overlap, scale, stride=32, even=even).columns
    assert (spans[0][0], spans[-1][1]) == (0, length)
    assert all(0 < (stop - start) * scale <= tile_size + 2 * max(scale, 1) for start, stop in spans)
    for (start, stop), (next_start, _) in itertools.pairwise(spans):
        assert start < next_start and stop - next_start >= overlap / scale - 1
        assert abs(next_start * scale - round(next_start * scale / 32) * 32) <= scale


def test_merging_half_a_million_boxes_takes_linear_work(comparison_counts):
    grid = plan_grid((21_300, 21_300), (1280, 1280), 128, stride=32)
    detections_by_tile, object_count = generate_lattice_detections(grid)
    assert len(merge_filtered_tiles(detections_by_tile, grid)) == object_count == 504_100
    assert sum(comparison_counts) < 20 * object_count


@given(SEEDS, st.sampled_from([128, 160, 256]), st.sampled_from([0, 32, 64]))
def test_a_perfect_detector_gives_each_object_once_and_exactly(seed, tile, overlap):
    rng, boxes = np.random.default_rng(seed), []
    positions, sizes = rng.integers(0, 560, (2, 40)), rng.choice([20, 30, 70, 150, 330], (2, 40))
    for x, y, width, height in zip(*positions, *sizes, strict=True):
        box = np.array([x, y, min(x + width, 600), min(y + height, 600)])
        if all(compute_naive_iou(box + (-8, -8, 8, 8), other) == 0 for other in boxes):
            boxes.append(box)
    result = find_blobs(draw_boxes((600, 600), boxes), tile=tile, overlap=overlap)
    np.testing.assert_array_equal(sort_boxes(result.boxes), sort_boxes(boxes))


@settings(max_examples=30)
@given(SEEDS, st.sampled_from([(128, 64), (256, 32), (128, 0), (64, 16)]))
def test_rotated_objects_are_merged_into_one_box_at_their_angle(seed, tile_and_overlap):
    tile, overlap = tile_and_overlap
    rng, grid = np.random.default_rng(seed), plan_grid((600, 600), (tile, tile), overlap)
    sizes = rng.uniform((20, 10), (120, 20), (60, 2))
    candidates = RotatedBoxes(np.column_stack([rng.uniform(80, 520, (60, 2)), sizes, rng.uniform(-1.5, 1.5, 60)]))
    polygons = build_polygons(candidates)
    is_too_close = np.tril(shapely.distance(polygons[:, None], polygons) < 8, -1).any(1)
    objects, polygons = candidates[~is_too_close], polygons[~is_too_close]
    detections_by_tile = {}
    for index in range(len(grid)):
        visible_areas = shapely.area(shapely.intersection(polygons, shapely.box(*grid[index])))
        boxes = objects[visible_areas > 1].clip(Boxes(grid[index]))
        detections_by_tile[index] = Instances(boxes, np.zeros(len(boxes), np.int64), rng.random(len(boxes)))
    merged = merge_filtered_tiles(detections_by_tile, grid)
    assert len(merged) == len(objects)
    assert compute_iou_matrix(objects, merged.boxes).max(1) == pytest.approx(1)


@pytest.mark.parametrize("shift", [0, 13, 50, 101])
def test_objects_at_tile_corners_and_across_several_tiles_are_exact(shift):
    boxes = np.array([[200, 200, 250, 250], [30, 300, 590, 340], [380, 20, 560, 270]]) + shift
    result = find_blobs(draw_boxes((750, 750), boxes), tile=256, overlap=64)
    np.testing.assert_array_equal(sort_boxes(result.boxes), sort_boxes(boxes))


def test_a_whole_box_replaces_its_fragment_and_neighbors_are_kept():
    grid = plan_grid((448, 256), (256, 256), 64)
    whole, fragment, inner = [200, 20, 290, 80, 0.8, 0], [200, 20, 256, 80, 0.9, 0], [215, 30, 235, 50, 0.7, 0]
    cars = [[200 + 11 * index, 100, 210 + 11 * index, 120, 0.6, 0] for index in range(4)]
    detections_by_tile = {
        0: Instances.from_rows([fragment, inner, *cars]),
        1: Instances.from_rows([whole, inner, *cars]),
    }
    assert sorted(merge_filtered_tiles(detections_by_tile, grid).to_rows().tolist()) == sorted([whole, inner, *cars])


def test_a_scene_is_tiled_at_the_training_scale():
    backend, boxes = BlobBackend(scale=0.5), [[100, 100, 108, 108], [6400, 900, 6408, 908]]
    np.testing.assert_allclose(sort_boxes(find_blobs(draw_boxes((6500, 1000), boxes), backend).boxes), boxes, atol=1)
    assert {shape[0] for shape in backend.shapes} == {64, 512}  # the resized candidate, and the tiles
