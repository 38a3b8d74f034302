"""Estimating how the camera moved between two frames, from the optical flow of the background."""

import cv2
import numpy as np

from utils.core.types import Array
from utils.io.imagery.readers import ImageReader
from utils.structures.boxes import transform_points
from utils.transforms.image import scale_size, to_rgb

THUMBNAIL_LENGTH = 384  # pixels on the long side
GRID_SIZE = 9  # points along each axis
FLOW_WINDOW_SIZE = (15, 15)
PYRAMID_LEVEL_COUNT = 4
MAX_REPROJECTION_ERROR = 1.0  # thumbnail pixels
MIN_INLIER_COUNT = 8
MIN_HOMOGRAPHY_INLIER_COUNT = GRID_SIZE**2 // 2


class CameraMotionEstimator:
    """Follows a grid of points from frame to frame. Unlike corners, a grid does not gather on the moving objects."""

    def __init__(self) -> None:
        self._previous_thumbnail: Array | None = None
        self._motion = np.eye(3)
        """The latest homography, in thumbnail pixels. It predicts the next one, which lets the camera move faster."""

    def estimate_motion(self, frame: ImageReader) -> Array:
        """Return the 3 x 3 homography from the previous frame's pixels to those of `frame`; identity if unknown."""
        previous, current = self._previous_thumbnail, _read_thumbnail(frame)
        self._previous_thumbnail = current
        motion = None
        if previous is not None and previous.shape == current.shape:
            motion = _fit_motion(previous, current, self._motion)
            if motion is None:  # the camera may have stopped or turned back
                motion = _fit_motion(previous, current, np.eye(3))
        self._motion = np.eye(3) if motion is None else motion
        to_thumbnail = np.diag([current.shape[1] / frame.size[0], current.shape[0] / frame.size[1], 1])
        return np.linalg.inv(to_thumbnail) @ self._motion @ to_thumbnail


def _read_thumbnail(frame: ImageReader) -> Array:
    """Return (height, width) gray pixels, reduced in two steps: area averaging is fast only by a whole factor."""
    width, height = scale_size(frame.size, min(THUMBNAIL_LENGTH / max(frame.size), 1))
    gray = cv2.cvtColor(to_rgb(frame.read(frame.full_window, frame.size)), cv2.COLOR_RGB2GRAY)
    if gray.shape[1] > 2 * width:
        gray = cv2.resize(gray, (2 * width, 2 * height), interpolation=cv2.INTER_LINEAR)
    return cv2.resize(gray, (width, height), interpolation=cv2.INTER_AREA)


def _fit_motion(previous: Array, current: Array, predicted_motion: Array) -> Array | None:
    """Return the homography between two thumbnails, or None if too few points agree on one."""
    fractions = (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE
    grid = np.stack(np.meshgrid(fractions, fractions), 2).reshape(-1, 2) * previous.shape[::-1]
    moved, statuses, _ = cv2.calcOpticalFlowPyrLK(
        previous,
        current,
        grid.astype(np.float32),
        transform_points(grid, predicted_motion).astype(np.float32),
        winSize=FLOW_WINDOW_SIZE,
        maxLevel=PYRAMID_LEVEL_COUNT - 1,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )
    is_followed = statuses.ravel() > 0  # false where there is no texture, as on calm water
    starts, ends = grid[is_followed], moved[is_followed].astype(np.float64)
    # A homography describes flat ground from any viewpoint, but needs points all over the frame to be stable.
    if len(starts) >= MIN_HOMOGRAPHY_INLIER_COUNT:
        homography, is_inlier = cv2.findHomography(starts, ends, cv2.RANSAC, MAX_REPROJECTION_ERROR, maxIters=200)
        if homography is not None and np.count_nonzero(is_inlier) >= MIN_HOMOGRAPHY_INLIER_COUNT:
            return homography
    if len(starts) >= MIN_INLIER_COUNT:
        similarity, is_inlier = cv2.estimateAffinePartial2D(starts, ends, ransacReprojThreshold=MAX_REPROJECTION_ERROR)
        if similarity is not None and np.count_nonzero(is_inlier) >= MIN_INLIER_COUNT:
            return np.vstack([similarity, (0, 0, 1)])
    return None
