"""Both box types against shapely, and the containers that hold them."""

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from shapely import affinity

from utils.structures.boxes import Boxes
from utils.structures.instances import Instances
from utils.structures.rotated_boxes import RotatedBoxes

# Small integers and right angles make shared edges and equal boxes common; the smallest sizes make slivers.
coordinates = st.integers(-4, 4).map(float) | st.floats(-20, 20).map(lambda value: round(value, 6))
sizes = st.integers(1, 8).map(float) | st.floats(0.01, 40) | st.just(1e-3)
angles = st.integers(-4, 4).map(lambda turns: turns * np.pi / 4) | st.floats(-4, 4) | st.just(1e-9)
rotated_rows = st.tuples(coordinates, coordinates, sizes, sizes, angles)
horizontal_rows = st.tuples(coordinates, coordinates, sizes, sizes)
any_rows = rotated_rows | horizontal_rows
GRID_SIZE = 1e-11  # without snapping, GEOS may drop the intersection of nearly equal polygons


def make_boxes(*rows):
    return (RotatedBoxes if len(rows[0]) == 5 else Boxes).from_center_form(np.array(rows, float))


def make_polygon(row):
    x, y, width, height, angle = (*row, 0)[:5]
    centered = shapely.box(-width / 2, -height / 2, width / 2, height / 2)
    return affinity.translate(affinity.rotate(centered, angle, (0, 0), use_radians=True), x, y)


def assert_same_shape(corners, polygon):
    assert shapely.hausdorff_distance(shapely.Polygon(corners), polygon) < 1e-6


@settings(max_examples=500)
@given(any_rows, any_rows)
def test_overlaps_match_shapely(first, second):
    first_polygon, second_polygon = make_polygon(first), make_polygon(second)
    area = shapely.intersection(first_polygon, second_polygon, grid_size=GRID_SIZE).area
    expected_iou = area / (first_polygon.area + second_polygon.area - area)
    assert make_boxes(first).compute_iou(make_boxes(second)) == pytest.approx([expected_iou], abs=1e-6)
    assert make_boxes(first).compute_ioa(make_boxes(second)) == pytest.approx([area / first_polygon.area], abs=1e-6)


@given(rotated_rows, st.sampled_from([0, 100_000]))
def test_a_box_equals_its_other_descriptions_and_does_not_overlap_a_neighbor_on_its_edge(row, offset):
    x, y, width, height, angle = row
    neighbor = x + width * np.cos(angle), y + width * np.sin(angle), width, height, angle
    others = make_boxes(row, (x, y, width, height, angle + np.pi), (x, y, height, width, angle + np.pi / 2), neighbor)
    ious = make_boxes(row).translate((offset, offset)).compute_iou(others.translate((offset, offset)))
    assert ious == pytest.approx([1, 1, 1, 0], abs=1e-6)


def test_a_positive_angle_is_clockwise_on_screen():
    corners = RotatedBoxes([10, 20, 10, 0, np.arctan2(3, 4)]).corners[0]
    np.testing.assert_allclose(corners, [(6, 17), (6, 17), (14, 23), (14, 23)])


@given(any_rows)
def test_corners_area_and_bounding_box_match_shapely(row):
    boxes, polygon = make_boxes(row), make_polygon(row)
    assert_same_shape(boxes.corners[0], polygon)
    assert_same_shape(boxes.from_corners(boxes.corners).corners[0], polygon)
    assert boxes.areas == pytest.approx([polygon.area])
    np.testing.assert_allclose(boxes.bounding_boxes.array[0], polygon.bounds, atol=1e-9)
    np.testing.assert_allclose(boxes.to_center_form()[0], row, atol=1e-9)


@given(st.lists(st.tuples(coordinates, coordinates), min_size=4, max_size=4))
def test_from_corners_gives_the_smallest_rectangle_around_any_quadrilateral(points):
    boxes, hull = RotatedBoxes.from_corners(np.array([points])), shapely.MultiPoint(points)
    assert boxes.areas[0] == pytest.approx(shapely.oriented_envelope(hull).area, abs=1e-6)
    assert shapely.MultiPoint(boxes.corners[0]).convex_hull.buffer(1e-6).covers(hull)
    assert boxes.sizes[0, 0] >= boxes.sizes[0, 1] and -np.pi / 2 <= boxes.angles[0] < np.pi / 2


@settings(max_examples=300)
@given(any_rows, horizontal_rows)
def test_clip_encloses_the_visible_part_at_the_same_angle(row, bounds):
    clipped, angle = make_boxes(row).clip(make_boxes(bounds)), (*row, 0)[4]
    visible = shapely.intersection(make_polygon(row), make_polygon(bounds), grid_size=GRID_SIZE)
    if visible.area > 1e-8:
        upright = affinity.rotate(visible, -angle, (0, 0), use_radians=True)
        assert_same_shape(clipped.corners[0], affinity.rotate(upright.envelope, angle, (0, 0), use_radians=True))
    else:
        assert clipped.areas[0] < 1e-5


def test_unite_groups_joins_fragments():
    boxes = Boxes([(0, 0, 2, 2), (9, 9, 10, 10), (1, -1, 5, 1)]).unite_groups(np.array([7, 3, 7]))
    assert boxes.array.tolist() == [[0, -1, 5, 2], [9, 9, 10, 10], [0, -1, 5, 2]]
    angle = np.arctan2(3, 4)  # fragments from -5 to 5 and from 5 to 7.5 along the direction (0.8, 0.6)
    fragments = RotatedBoxes([(5, 3.75, 2, 2.5, angle + np.pi / 2), (50, 50, 1, 1, 0), (0, 0, 10, 2, angle)])
    expected = [(1, 0.75, 12.5, 2, angle), (50, 50, 1, 1, 0), (1, 0.75, 12.5, 2, angle)]
    np.testing.assert_allclose(fragments.unite_groups(np.array([7, 3, 7])).array, expected, atol=1e-9)


@given(any_rows)
def test_flips_scaling_and_translation_match_shapely(row):
    boxes, polygon = make_boxes(row), make_polygon(row)
    transposed = boxes.transform(np.array([[0, -1, 9], [1, 0, 0], [0, 0, 1]]))
    assert_same_shape(transposed.corners[0], affinity.affine_transform(polygon, [0, -1, 1, 0, 9, 0]))
    assert_same_shape(
        boxes.scale(2).translate((3, 4)).corners[0], affinity.affine_transform(polygon, [2, 0, 0, 2, 3, 4])
    )
    stretched = affinity.scale(polygon, 2, 3, origin=(0, 0))
    assert boxes.scale((2, 3)).areas[0] == pytest.approx(stretched.area, rel=1e-4)
    assert boxes.scale((2, 3)).centers[0] == pytest.approx(stretched.centroid.coords[0], abs=1e-4)


@pytest.mark.parametrize("box_type", [Boxes, RotatedBoxes])
def test_every_operation_accepts_no_boxes(box_type):
    boxes, bounds = box_type(), Boxes.from_size((8, 8))
    results = boxes.clip(bounds), boxes.scale((1, 2)), boxes.unite_groups(np.zeros(0, int)), boxes.transform(np.eye(3))
    assert [result.array.shape for result in results] == [(0, box_type.column_count)] * 4
    assert boxes.compute_iou(bounds).shape == (0,)


def test_instances_are_indexed_and_concatenated_together():
    first = Instances.from_rows([(0, 0, 4, 2, 0.3, 0.5, 1), (9, 9, 4, 2, 0.1, 0.9, 2)], RotatedBoxes)
    joined = Instances.concatenate([Instances.create_empty(), first, first[first.class_ids == 1]]).sort_by_score()
    assert (joined.class_ids.tolist(), joined.scores.tolist()) == ([2, 1, 1], [0.9, 0.5, 0.5])
    assert joined.boxes.angles.tolist() == [0.1, 0.3, 0.3]
    assert joined.to_rows()[0].tolist() == [9, 9, 4, 2, 0.1, 0.9, 2]
    with pytest.raises(ValueError, match="one length"):
        first.with_boxes(Boxes())
