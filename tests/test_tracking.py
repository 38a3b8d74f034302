"""--track and `Detector(track=True)`, on generated videos whose objects are known."""

import sys
from collections import Counter, defaultdict
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest

from benchmarks.flights import Flight, count_detectable_objects, identify_objects
from skyolo import Detector, SkyoloError
from skyolo.inference.tracking import tracker as tracker_module
from skyolo.inference.tracking.camera_motion import CameraMotionEstimator
from skyolo.inference.tracking.tracker import NO_TRACK, ObjectTracker
from skyolo.synthetic import generate_overhead_image
from tests.helpers import TINY_WEIGHTS, write_file
from tests.oriented_weights import write_oriented_weights
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import ArrayReader
from utils.structures.boxes import Boxes, transform_points
from utils.structures.instances import Instances

pytest.importorskip("norfair")

SCENE, OBJECTS = generate_overhead_image(np.random.default_rng(1), 512)
BLANK_FRAME = ArrayReader(np.zeros((300, 400, 3), np.uint8), BandConfig(), "blank")


@pytest.fixture(scope="module")
def flight(tmp_path_factory):
    """A video's path, and every object's box in each of its frames."""
    path = tmp_path_factory.mktemp("flight") / "flight.mp4"
    return path, Flight(SCENE, OBJECTS.boxes, (224, 160), frame_count=60, moving_count=4).save_video(path)


def track_objects(objects_by_frame, frames=None):
    """Return the ids of each object. A frame maps object names to (x, y[, class id[, score]]) of 10 px boxes."""
    contents = []
    for index, objects in enumerate(objects_by_frame):
        table = np.array([(*values, *(0, 0.9)[len(values) - 2 :]) for values in objects.values()]).reshape(-1, 4)
        detections = Instances(
            Boxes.from_extents(table[:, :2] - 5, table[:, :2] + 5), table[:, 2].astype(np.int64), table[:, 3]
        )
        contents.append((frames[index] if frames else BLANK_FRAME, detections))
    ids_by_name = defaultdict(set)
    tracked = ObjectTracker(frame_rate=10, confidence=0.25).track_frames(contents, lambda content: content)
    for objects, (_, track_ids) in zip(objects_by_frame, tracked, strict=True):
        for name, track_id in zip(objects, track_ids.tolist(), strict=True):
            ids_by_name[name].add(track_id)
    return ids_by_name


def assert_one_id_each(ids_by_name):
    assert sorted(map(tuple, ids_by_name.values())) == [(index + 1,) for index in range(len(ids_by_name))]


def test_small_fast_objects_keep_their_ids_as_they_cross():
    frames = [
        {"east": (20 + 30 * step, 150), "south": (206, 20 + 22 * step), "parked": (215, 165)} for step in range(12)
    ]
    assert_one_id_each(track_objects(frames))


def test_a_car_keeps_its_id_through_a_turn_and_a_stop():
    headings = np.radians(np.clip(np.arange(-20, 60) * 4.5, 0, 90))  # 90 degrees in 2 s
    speeds = np.interp(np.arange(80), (45, 70), (3, 0))  # 3 lengths a second, then braking
    centers = 30 + np.cumsum(speeds[:, None] * np.column_stack([np.cos(headings), np.sin(headings)]), 0)
    assert_one_id_each(track_objects([{"car": tuple(center)} for center in centers]))


def test_an_object_that_is_missed_keeps_its_id_until_the_timeout():
    def track_with_gap(gap_length):
        steps = [{"moving": (20 + 6 * step, 50), "parked": (90, 200)} for step in range(gap_length + 12)]
        return track_objects([{} if 6 <= step < 6 + gap_length else objects for step, objects in enumerate(steps)])

    assert_one_id_each(track_with_gap(28))
    assert [len(ids) for ids in track_with_gap(33).values()] == [2, 2]


def test_an_object_that_is_seldom_detected_keeps_its_id():
    assert_one_id_each(track_objects([{"a": (50, 50)} if step < 3 or step % 10 == 0 else {} for step in range(120)]))


def test_a_car_that_enters_does_not_inherit_the_id_of_one_that_left():
    leaving = [{"leaving": (x, 100)} for x in range(340, 400, 5)]
    entering = [{"entering": (x, 112)} for x in range(395, 340, -5)]
    assert_one_id_each(track_objects(leaving + [{}] * 5 + entering))


def test_flicker_duplicates_and_doubtful_boxes_add_no_id():
    frames = [
        {
            "car": (50, 50, step % 2),
            "neighbor": (61, 50),
            "second class": (50, 51, 2, 0.6),
            "between": (55.5, 50, 0, 0.6),
            "weak": (300, 50, 0, 0.3),
            "fading": (200, 200, 0, 0.9 if step < 3 else 0.3),
        }
        for step in range(10)
    ]
    frames[4]["glint"] = (100, 250)
    ids_by_name = track_objects(frames)
    assert [ids_by_name.pop(name) for name in ("second class", "between", "weak", "glint")] == [{NO_TRACK}] * 4
    assert_one_id_each(ids_by_name)


def warp_scene(matrix, size=(320, 240)):
    return ArrayReader(cv2.warpPerspective(SCENE, matrix, size), BandConfig(), "frame")


def test_a_jerking_camera_does_not_swap_parked_cars(monkeypatch):
    cars = np.array([(x, y) for x in range(200, 300, 14) for y in (200, 214)], float)
    shifts = np.random.default_rng(0).uniform(-12, 12, (15, 2)) - 90
    frames = [warp_scene(np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])) for x, y in shifts]
    objects_by_frame = [dict(enumerate(map(tuple, cars + shift))) for shift in shifts]
    assert_one_id_each(track_objects(objects_by_frame, frames))
    monkeypatch.setattr(CameraMotionEstimator, "estimate_motion", lambda self, frame: np.eye(3))
    assert max(map(len, track_objects(objects_by_frame, frames).values())) > 1


def test_camera_motion_is_found_in_source_pixels():
    first = np.diag([2.5, 2.5, 1])
    motion = np.vstack([cv2.getRotationMatrix2D((500, 300), 3, 1.03) + [[0, 0, -25], [0, 0, -14]], (1e-5, 2e-5, 1)])
    estimator, points = CameraMotionEstimator(), np.array([(100.0, 100), (900, 500)])
    np.testing.assert_allclose(estimator.estimate_motion(warp_scene(first, (1000, 600))), np.eye(3))
    estimate = estimator.estimate_motion(warp_scene(motion @ first, (1000, 600)))
    np.testing.assert_allclose(transform_points(points, estimate), transform_points(points, motion), atol=1.5)
    np.testing.assert_allclose(estimator.estimate_motion(BLANK_FRAME), np.eye(3))


def test_ended_tracks_are_forgotten():
    tracker = ObjectTracker(frame_rate=1, confidence=0.25)
    boxes = [Boxes((x, 50, x + 10, 60)) for x in range(10, 380, 50) for _ in range(4)] * 5
    contents = [(BLANK_FRAME, Instances(box, np.zeros(1, np.int64), np.ones(1))) for box in boxes]
    assert max(ids[0] for _, ids in tracker.track_frames(contents, lambda content: content)) == 40
    assert len(tracker.live_track_ids) <= 4


@pytest.mark.parametrize("tile", ["off", 128])
def test_a_flight_counts_each_detectable_object_once(flight, tile):
    path, labels_by_frame = flight
    kwargs = {"imgsz": 224} if tile == "off" else {}
    results = Detector(TINY_WEIGHTS, tile=tile, **kwargs)(path, track=True)
    objects_by_frame = [identify_objects(r.instances.boxes, labels_by_frame[r.frame_index]) for r in results]
    detectable_count = count_detectable_objects(objects_by_frame)
    track_ids = np.concatenate([result.track_ids for result in results])
    assert detectable_count > 20 and track_ids.max() == pytest.approx(detectable_count, rel=0.05)
    table = pd.DataFrame({"id": track_ids, "object": np.concatenate(objects_by_frame)}).query("object >= 0")
    counts_by_id = pd.crosstab(table["id"], table["object"]).drop(NO_TRACK, errors="ignore")
    tracked_count = counts_by_id.to_numpy().sum()
    assert tracked_count > 0.9 * len(table)
    assert counts_by_id.max().sum() > 0.95 * tracked_count  # detections that have their object's usual id
    assert [item["track_id"] for item in results[5].to_dict()["objects"]] == results[5].track_ids.tolist()


def test_the_tables_agree_with_detector_also_after_a_resume(flight, weights, cli):
    for name in ("a", "=b"):
        write_file(f"in/{name}.mp4", flight[0].read_bytes())
    write_file("in/c.mp4", b"not a video yet")
    write_file("in/photo.png", SCENE[:64, :64])
    flags = ("--weights", weights, "--source", "in", "--track", "--vid-stride", 6)
    assert "not to the 1 image" in cli("detect", *flags, status=1)
    write_file("in/c.mp4", flight[0].read_bytes())
    assert cli("detect", "--resume").count("unique objects") == 1
    tracks, counts = (pd.read_csv(f"runs/detect/exp/{name}.csv") for name in ("tracks", "counts"))
    assert list(tracks)[:7] == ["frame", "id", "bb_left", "bb_top", "bb_width", "bb_height", "conf"]
    assert list(counts) == ["source", "aircraft", "storage tank", "truck"]
    assert counts["source"].tolist() == ["'=b.mp4", "a.mp4", "c.mp4"]
    expected = pd.DataFrame(
        {"frame": result.frame_index + 1, "id": item["track_id"], "left": item["box"][0], **item}
        for result in Detector(weights).stream(flight[0], track=True, vid_stride=6)
        for item in result.to_dict()["objects"]
        if item["track_id"] != NO_TRACK
    ).sort_values(["frame", "id"])
    names = expected.groupby(["id", "name"])["confidence"].sum().unstack().idxmax(axis=1)
    for source, rows in tracks.groupby("source"):
        np.testing.assert_allclose(rows[["frame", "id", "bb_left"]], expected[["frame", "id", "left"]], atol=0.006)
        assert rows["name"].tolist() == names[rows["id"]].tolist()
        assert Counter(counts.set_index("source").loc[source].to_dict()) == Counter(names)
    assert cv2.VideoCapture("runs/detect/exp/a.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 10


def test_oriented_tracks_have_corners(flight, cli):
    weights = write_oriented_weights(Path("oriented.pt"))
    cli("detect", "--weights", weights, "--source", flight[0], "--track", "--vid-stride", 6, "--nosave")
    tracks = pd.read_csv("runs/detect/exp/tracks.csv")
    assert tracks["id"].value_counts().median() >= 3
    np.testing.assert_allclose(tracks[["x1", "x2", "x3", "x4"]].min(axis=1), tracks["bb_left"], atol=0.011)


def test_images_in_a_row_are_tracked_as_frames():
    results = Detector(TINY_WEIGHTS)((SCENE[:128, x : x + 128] for x in range(0, 20, 4)), track=True)
    assert len(set.intersection(*(set(result.track_ids) - {NO_TRACK} for result in results))) >= 2


def test_track_is_refused_where_it_cannot_be_obeyed(flight, weights, cli, monkeypatch):
    flags = ("detect", "--weights", weights, "--track", "--source")
    assert "has only images" in cli(*flags, write_file("a.png", SCENE), status=1)
    monkeypatch.setattr(tracker_module, "MAX_OBJECT_COUNT", 1)
    with pytest.raises(SkyoloError, match="tracking takes 1 at most"):
        Detector(weights)(flight[0], track=True)
    monkeypatch.setitem(sys.modules, "norfair", None)
    assert ".[track]" in cli(*flags, flight[0], status=1)
    assert not Path("runs").exists()
