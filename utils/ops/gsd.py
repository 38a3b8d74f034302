"""Ground sample distance (GSD): the meters on the ground that one pixel covers."""

import math
from typing import Protocol

import numpy as np

from utils.core.errors import SkyoloError
from utils.core.types import Array, Scale, Size

Gsd = tuple[float, float]
"""Meters for each pixel, along the image's x and y axes."""

# Relative to the training scale. Past these, the objects are under a pixel, or the input is a fraction of one object.
MAX_ENLARGEMENT, MAX_REDUCTION = 10, 100
SCALE_TOLERANCE = 0.01  # a projection's own distortion is not worth the blur of resampling
WGS84_SEMI_MAJOR_AXIS, WGS84_ECCENTRICITY_SQUARED = 6_378_137.0, 6.69437999014e-3


class SupportsLongitudeLatitude(Protocol):
    """What `compute_gsd` needs of a raster's georeference."""

    def to_longitude_latitude(self, points: Array, /) -> Array:
        """Convert (..., 2) pixel positions to degrees."""


def compute_gsd(georeference: SupportsLongitudeLatitude, size: Size) -> Gsd:
    """Measure the center pixel on the WGS 84 ellipsoid, which holds for degrees, feet and Web Mercator alike."""
    center = np.divide(size, 2)
    longitudes, latitudes = np.radians(georeference.to_longitude_latitude(center + [(0, 0), (1, 0), (0, 1)])).T
    # Earth-centered coordinates have no special case at the poles or the antimeridian.
    radii = WGS84_SEMI_MAJOR_AXIS / np.sqrt(1 - WGS84_ECCENTRICITY_SQUARED * np.sin(latitudes) ** 2)
    x = radii * np.cos(latitudes) * np.cos(longitudes)
    y = radii * np.cos(latitudes) * np.sin(longitudes)
    z = radii * np.sin(latitudes) * (1 - WGS84_ECCENTRICITY_SQUARED)
    origin, right, below = np.stack([x, y, z], 1)
    return math.dist(origin, right), math.dist(origin, below)


def match_gsd(input_gsd: Gsd, model_gsd: float, training_scale: float, name: object) -> Scale:
    """Return the scale at which a network pixel covers `model_gsd` meters of the input called `name`."""
    x_scale, y_scale = (gsd / model_gsd for gsd in input_gsd)
    factors = x_scale / training_scale, y_scale / training_scale
    if not all(1 / MAX_REDUCTION <= factor <= MAX_ENLARGEMENT for factor in factors):
        raise SkyoloError(
            f"{name}: its GSD is {format_gsd(input_gsd)}, and the model's training imagery has "
            f"{model_gsd * training_scale:.3g} m. Check its CRS, or use weights for such imagery; in val.py and "
            "detect.py, --tile-scale sets the scale regardless."
        )
    if all(abs(factor - 1) <= SCALE_TOLERANCE for factor in factors):
        return training_scale, training_scale
    return x_scale, y_scale


def format_gsd(gsd: Gsd) -> str:
    """Format `gsd` with its unit, as in "0.3 m" or "0.3 x 0.5 m"."""
    return f"{format_pair(gsd)} m"


def format_pair(values: tuple[float, float]) -> str:
    """Format an (x, y) pair as one number if the two agree to within the tolerance."""
    x, y = values
    return f"{x:.3g}" if math.isclose(x, y, rel_tol=SCALE_TOLERANCE) else f"{x:.3g} x {y:.3g}"
