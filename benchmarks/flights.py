"""Simulated drone flights: a camera that pans, rotates and zooms over a labeled scene, in which some objects move."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from skyolo.inference.detection.video import open_video_writer
from utils.core.types import Array, Size
from utils.structures.boxes import BaseBoxes, Boxes, transform_points
from utils.transforms.image import paste_image

FRAME_RATE = 30
MAX_ZOOM = 1.2
MIN_IOU = 0.3
SPEED_RANGE = (0.03, 0.2)  # a moving object's lengths per frame


@dataclass(frozen=True)
class Flight:
    """One pass from the left of the RGB `scene` to its right. `boxes` are its objects, in its pixels."""

    scene: Array
    boxes: Boxes
    frame_size: Size
    frame_count: int
    moving_count: int = 0
    """This many copies of objects cross the scene on straight lines."""
    seed: int = 0

    def generate_frames(self) -> Iterator[tuple[Array, BaseBoxes]]:
        """Yield each RGB frame, and every object's box in it, in a fixed order; one out of view has no area."""
        rng = np.random.default_rng(self.seed)
        windows = self.boxes.array[rng.choice(len(self.boxes), self.moving_count)].round().astype(int).clip(0)
        patches = [self.scene[top:bottom, left:right] for left, top, right, bottom in windows]
        sizes = Boxes(windows).sizes
        midpoints = rng.uniform(0.2, 0.8, (self.moving_count, 2)) * self.scene.shape[1::-1]
        headings = rng.uniform(0, 2 * math.pi, self.moving_count)
        speeds = rng.uniform(*SPEED_RANGE, self.moving_count) * sizes.max(1, initial=0)
        velocities = np.column_stack([np.cos(headings), np.sin(headings)]) * speeds[:, None]
        phases = rng.uniform(0, 2 * math.pi, 3)
        for frame_index in range(self.frame_count):
            scene = self.scene.copy()
            positions = (midpoints + velocities * (frame_index - self.frame_count / 2)).round()
            for patch, (left, top) in zip(patches, positions.astype(int).tolist(), strict=True):
                paste_image(scene, patch, left, top)
            boxes = Boxes.concatenate([self.boxes, Boxes.from_extents(positions, positions + sizes)])
            matrix = self._compute_view(frame_index / max(self.frame_count - 1, 1), phases)
            # The box around a rotated box would be much larger than its object, so only the center is rotated.
            center_form = [transform_points(boxes.centers, matrix), boxes.sizes * math.hypot(*matrix[0, :2])]
            boxes = Boxes.from_center_form(np.hstack(center_form)).clip(Boxes.from_size(self.frame_size))
            yield cv2.warpAffine(scene, matrix[:2], self.frame_size), boxes

    def _compute_view(self, progress: float, phases: Array) -> Array:
        """Return the 3 x 3 matrix from the scene's pixels to the frame's, at `progress` from 0 to 1."""
        sway, turn, zoom = np.sin(2 * math.pi * progress * np.array([1.5, 0.5, 1]) + phases)
        (width, height), margin = self.scene.shape[1::-1], self.frame_size[0] / 2
        center = np.array([margin + progress * (width - 2 * margin), height * (0.5 + 0.1 * sway)])
        matrix = cv2.getRotationMatrix2D(center.tolist(), 30 * turn, MAX_ZOOM**zoom)
        matrix[:, 2] += np.divide(self.frame_size, 2) - center
        return np.vstack([matrix, (0, 0, 1)])

    def save_video(self, path: Path) -> list[BaseBoxes]:
        """Write the flight as an MP4 file, and return each frame's boxes."""
        boxes_by_frame = []
        with open_video_writer(path, FRAME_RATE) as add_frame:
            for frame, boxes in self.generate_frames():
                add_frame(frame)
                boxes_by_frame.append(boxes)
        return boxes_by_frame


def identify_objects(detected: BaseBoxes, labeled: BaseBoxes) -> Array:
    """Return the index in `labeled` of each of the `detected` boxes, or -1."""
    indices = np.full(len(detected), -1)
    for index in range(len(detected)):
        ious = detected.bounding_boxes[[index]].compute_iou(labeled)
        if ious.max() >= MIN_IOU:
            indices[index] = ious.argmax()
    return indices


def count_detectable_objects(object_indices_by_frame: Iterable[Array], min_frame_count: int = 3) -> int:
    """Count the labeled objects that were detected in `min_frame_count` frames or more."""
    indices = np.concatenate([np.unique(indices[indices >= 0]) for indices in object_indices_by_frame])
    return int((np.bincount(indices) >= min_frame_count).sum())
