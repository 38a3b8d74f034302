"""The size and direction of boxes on the ground. They are measured on the WGS 84 ellipsoid, so no CRS distorts them."""

from typing import NamedTuple

import numpy as np
from rasterio import warp

from utils.core.types import Array
from utils.io.imagery.georeference import LONGITUDE_LATITUDE

EARTH_CENTERED_CRS = "EPSG:4978"  # x, y and z in meters, with no special case at the poles or the antimeridian


class GroundSizes(NamedTuple):
    """The measurements of n boxes. Each field has shape (n,)."""

    lengths: Array
    """The longer side, in meters."""
    widths: Array
    """The shorter side, in meters."""
    areas: Array
    """In square meters."""
    headings: Array
    """The direction of the longer side, in degrees clockwise from true north. A box has no front, so it is 0 to 180."""


def convert_to_earth_centered(points: Array) -> Array:
    """Convert (..., 2) longitudes and latitudes to (..., 3) meters from the center of the Earth."""
    longitudes, latitudes = points.reshape(-1, 2).T
    coordinates = warp.transform(LONGITUDE_LATITUDE, EARTH_CENTERED_CRS, longitudes, latitudes, 0 * latitudes)
    return np.stack(coordinates, 1).reshape(*points.shape[:-1], 3)


def measure_boxes(geographic_corners: Array) -> GroundSizes:
    """Measure boxes from the longitude and latitude of their (n, 4, 2) corners."""
    if not len(geographic_corners):
        return GroundSizes(*np.zeros((4, 0)))
    first, second, third, fourth = convert_to_earth_centered(geographic_corners).transpose(1, 0, 2)
    # Each axis is the mean of two opposite sides, so it passes through the center.
    axis, other_axis = (second - first + third - fourth) / 2, (fourth - first + third - second) / 2
    sides = np.linalg.norm([axis, other_axis], axis=2)
    long_axis = np.where((sides[0] > sides[1])[:, None], axis, other_axis)
    areas = np.linalg.norm(np.cross(axis, other_axis), axis=1)
    headings = _compute_azimuths(long_axis, first + third, geographic_corners[..., 1].mean(1)) % 180
    return GroundSizes(sides.max(0), sides.min(0), areas, headings)


def _compute_azimuths(directions: Array, positions: Array, latitudes: Array) -> Array:
    """Return the degrees from north of (n, 3) Earth-centered `directions` at `positions`, which have `latitudes`."""
    longitudes, latitudes = np.arctan2(positions[:, 1], positions[:, 0]), np.radians(latitudes)
    x, y, z = directions.T
    east = y * np.cos(longitudes) - x * np.sin(longitudes)
    north = z * np.cos(latitudes) - (x * np.cos(longitudes) + y * np.sin(longitudes)) * np.sin(latitudes)
    return np.degrees(np.arctan2(east, north))
