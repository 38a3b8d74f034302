"""Linking detections into tracks. Norfair filters each object's center and matches; the cost of a match is ours.

Centers are compared, not overlaps: a small, fast object does not overlap itself between frames, and a center means
the same for either box type and for any rotation of the camera. Distances are in object lengths, a box's long side.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from skyolo.inference.tracking.camera_motion import CameraMotionEstimator
from utils.core.errors import SkyoloError, import_optional
from utils.core.types import Array, Size
from utils.io.imagery.readers import ImageReader
from utils.ops.neighbors import find_overlapping_pairs
from utils.ops.nms import batched_nms
from utils.structures.boxes import BaseBoxes, transform_points
from utils.structures.instances import Instances, zip_fields

Frame = TypeVar("Frame")

NO_TRACK = -1
CONFIRMATION_HIT_COUNT = 3  # a track gets an id once its detections outnumber its misses by this many
CONFIRMATION_CONFIDENCE = 0.45  # of those detections; a low --conf-thres lowers it
TIMEOUT_SECONDS, MIN_TIMEOUT_FRAMES = 3, 10  # an object that is missed for longer gets a new id
MAX_FRAME_RATE = 240  # a file with a variable frame rate may state its clock's rate, such as 90,000
DELAY_FRAMES = 4  # frames are held back, so that the detections before a track's confirmation also get its id
MAX_OBJECT_COUNT = 2000  # in one frame; matching is quadratic
DUPLICATE_IOU = 0.6
REDUNDANT_SCORE_RATIO, REDUNDANT_AREA_FRACTION = 0.85, 0.5
MIN_LENGTH = 8  # pixels; the error of the camera's motion does not shrink with the object
BORDER_MARGIN = 2  # pixels
# A detection can match a track within its gate, a radius in object lengths around its predicted center.
BASE_GATE, GATE_PER_FRAME, GATE_PER_LENGTH_MOVED, MAX_GATE = 0.5, 0.005, 0.5, 4.0
# These are added to the distance, so that among the matches in the gate the more plausible one wins.
CLASS_CHANGE_COST, SIZE_CHANGE_COST, MISSED_COST = 0.2, 0.3, 0.2
MAX_COST = 100.0
PROCESS_NOISE_RATE = 45  # over the squared frame rate: the fewer frames, the more a velocity changes between them


class _Observation(NamedTuple):
    """What a Norfair detection carries besides its center."""

    detection_index: int
    length: float
    class_id: int
    can_confirm: bool


class _MatchCost:
    """The distance function, with the interface of `norfair.distances.Distance`."""

    def get_distances(self, tracks: Sequence[Any], detections: Sequence[Any]) -> Array:
        """Return the (detections, tracks) cost of each match, which is infinite outside the track's gate."""
        if not tracks:
            return np.zeros((len(detections), 0))
        x, y, x_velocity, y_velocity = _get_states(tracks).T
        _, track_lengths, track_class_ids, was_confident = np.array([track.last_detection.data for track in tracks]).T
        _, lengths, class_ids, can_confirm = np.array([detection.data for detection in detections]).T[..., None]
        centers = np.concatenate([detection.points for detection in detections])
        elapsed_frames = np.array([track.age - track.last_detection.age for track in tracks])
        lengths_moved_unseen = np.hypot(x_velocity, y_velocity) * (elapsed_frames - 1) / track_lengths
        gates = np.minimum(
            BASE_GATE + GATE_PER_FRAME * elapsed_frames + GATE_PER_LENGTH_MOVED * lengths_moved_unseen, MAX_GATE
        )
        # One detection gives no velocity, so a new object may be far away in the next frame.
        gates[(was_confident > 0) & [track.age == 1 for track in tracks]] = MAX_GATE
        distances = np.hypot(centers[:, :1] - x, centers[:, 1:] - y) / np.maximum(lengths, track_lengths)
        costs = (
            distances
            + CLASS_CHANGE_COST * (class_ids != track_class_ids)
            + SIZE_CHANGE_COST * np.abs(np.log(lengths) - np.log(track_lengths))
            + MISSED_COST * (elapsed_frames > 1)
        )
        is_allowed = (can_confirm > 0) | [track.id is not None for track in tracks]
        return np.where(is_allowed & (distances <= gates), costs, np.inf)


def _find_redundant_boxes(detections: Instances) -> Array:
    """Return the (n,) mask of the boxes that clearly better ones of their class cover, as between two objects."""
    boxes, class_ids, scores = detections.boxes, detections.class_ids, detections.scores
    indices, others, fractions = find_overlapping_pairs(boxes, class_ids, boxes, class_ids, 0, BaseBoxes.compute_ioa)
    is_other_better = scores[indices] < REDUNDANT_SCORE_RATIO * scores[others]
    return np.bincount(indices, fractions * is_other_better, len(detections)) > REDUNDANT_AREA_FRACTION


def _get_states(tracks: Sequence[Any]) -> Array:
    """Return (n, 4) x, y and their velocities in pixels per frame, from each track's Kalman filter."""
    return np.array([track.filter.x for track in tracks]).reshape(-1, 4)


class ObjectTracker:
    """The tracks of one video of `frame_rate` frames a second, whose detections exceed `confidence`.

    Their states are in the latest frame's pixels.
    """

    def __init__(self, frame_rate: float, confidence: float) -> None:
        self._norfair = import_optional("norfair", "track")
        frame_rate = min(frame_rate, MAX_FRAME_RATE)
        self.confirmation_confidence = min(CONFIRMATION_CONFIDENCE, 2 * confidence)
        self._timeout_frames = max(round(TIMEOUT_SECONDS * frame_rate), MIN_TIMEOUT_FRAMES)
        self._tracker = self._norfair.Tracker(
            "euclidean",
            distance_threshold=MAX_COST,
            hit_counter_max=self._timeout_frames,
            initialization_delay=CONFIRMATION_HIT_COUNT - 1,
            # With this vel_variance, the first two detections set the velocity.
            filter_factory=self._norfair.OptimizedKalmanFilterFactory(
                Q=PROCESS_NOISE_RATE / frame_rate**2, pos_variance=4, vel_variance=1000
            ),
            past_detections_length=0,
        )
        self._tracker.distance_function = _MatchCost()  # the constructor takes only functions of one pair

    @property
    def live_track_ids(self) -> set[int]:
        """The ids that a later frame can still have."""
        return {track.id for track in self._tracker.tracked_objects if track.id is not None}

    def track_frames(
        self, frames: Iterable[Frame], get_content: Callable[[Frame], tuple[ImageReader, Instances]]
    ) -> Iterator[tuple[Frame, Array]]:
        """Yield each of `frames`, whose pixels and n detections `get_content` returns, with its (n,) track ids.

        Ids start at 1. A duplicate box, and a detection whose track was not confirmed in time, get `NO_TRACK`.
        """
        motion_estimator = CameraMotionEstimator()
        delayed: deque[tuple[Frame, int, dict[int, Any]]] = deque()

        def release_frames(kept_count: int) -> Iterator[tuple[Frame, Array]]:
            while len(delayed) > kept_count:
                frame, detection_count, tracks = delayed.popleft()
                track_ids = np.full(detection_count, NO_TRACK, np.int64)
                track_ids[list(tracks)] = [track.id or NO_TRACK for track in tracks.values()]
                yield frame, track_ids

        for frame in frames:
            reader, detections = get_content(frame)
            if len(detections) > MAX_OBJECT_COUNT:
                raise SkyoloError(
                    f"{reader.name}: a frame has {len(detections):,} detections, and tracking takes "
                    f"{MAX_OBJECT_COUNT:,} at most. Raise --conf-thres, or give --classes or --max-det."
                )
            tracks = self._match_detections(detections, reader.size, motion_estimator.estimate_motion(reader))
            reader.close()
            delayed.append((frame, len(detections), tracks))
            yield from release_frames(DELAY_FRAMES)
        yield from release_frames(0)

    def _match_detections(self, detections: Instances, frame_size: Size, camera_motion: Array) -> dict[int, Any]:
        """Advance one frame. Return Norfair's track by detection index; its `id` is None until it is confirmed.

        `camera_motion` is the 3 x 3 homography from the previous frame's pixels to this one's.
        """
        boxes = detections.boxes
        # NMS works within a class, so an object of an ambiguous class may have two boxes.
        indices = batched_nms(boxes, detections.scores, np.zeros_like(detections.class_ids), DUPLICATE_IOU)
        lengths = np.maximum(boxes.sizes.max(1), MIN_LENGTH)
        # A doubtful box may continue a track, but must not confirm a new one, which would be counted.
        can_confirm = (detections.scores >= self.confirmation_confidence) & ~_find_redundant_boxes(detections)
        columns = boxes.centers, lengths, detections.class_ids, can_confirm
        observations = [
            self._norfair.Detection(np.array([center]), data=_Observation(index, *values))
            for index, center, *values in zip_fields(indices, *(column[indices] for column in columns))
        ]
        previous_velocities = self._compensate_motion(camera_motion)
        self._tracker.update(observations)
        tracks = {
            track.last_detection.data.detection_index: track
            for track in self._tracker.tracked_objects
            if track.last_detection.age == track.age
        }
        for track in tracks.values():
            if track.id is not None:
                track.hit_counter = self._timeout_frames  # else an object that is missed in most frames would expire
        # The center of a box that the frame's border cuts is not its object's, so it must not change the velocity.
        bounds = boxes.bounding_boxes
        is_cut = (bounds.top_left < BORDER_MARGIN) | (bounds.bottom_right > np.subtract(frame_size, BORDER_MARGIN))
        for index, axis in np.argwhere(is_cut).tolist():
            if index in tracks and (track := tracks[index]) in previous_velocities:
                track.filter.x[2 + axis] = previous_velocities[track][axis]
        return tracks

    def _compensate_motion(self, camera_motion: Array) -> dict[Any, Array]:
        """Move every track into the new frame's pixels, and return each one's velocity there.

        Norfair would accumulate the motion since the first frame, which loses all precision on a long flight.
        """
        tracks = self._tracker.tracked_objects
        states = _get_states(tracks)
        centers = transform_points(states[:, :2], camera_motion)
        velocities = transform_points(states[:, :2] + states[:, 2:], camera_motion) - centers
        for track, state in zip(tracks, np.hstack([centers, velocities])[..., None], strict=True):
            track.filter.x = state
        return dict(zip(tracks, velocities, strict=True))
