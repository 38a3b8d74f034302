"""Converting between a raster's pixels and the map. Map coordinates are float64."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from rasterio import Affine, warp
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS
from rasterio.errors import CRSError

from utils.core.errors import SkyoloError
from utils.core.types import Array
from utils.io.files import read_bytes
from utils.io.imagery.local_gdal import open_local, run_gdal
from utils.io.imagery.orientation import Orientation
from utils.io.imagery.sources import find_projection_files

LONGITUDE_LATITUDE = "OGC:CRS84"
MAX_PROJECTION_BYTES = 1 << 20
BISECTION_STEPS = 20


@dataclass(frozen=True)
class Georeference:
    """The mapping between the upright image's pixels and the coordinates of `crs`."""

    affine: Affine
    """From (column, row) to (x, y). The origin is the outer corner of the first pixel."""
    crs: str
    """As WKT, or any other string that rasterio accepts."""

    def to_map(self, points: Array) -> Array:
        """Convert (..., 2) pixel positions to coordinates in `crs`."""
        return _apply_affine(self.affine, points)

    def to_pixels(self, points: Array) -> Array:
        """Convert (..., 2) coordinates in `crs` to pixel positions."""
        return _apply_affine(~self.affine, points)

    def move_origin(self, origin: ArrayLike) -> "Georeference":
        """Return the georeference of the same grid, in which the pixel position `origin` becomes (0, 0)."""
        (x, y), affine = self.to_map(np.asarray(origin)).tolist(), self.affine
        return Georeference(Affine(affine.a, affine.b, x, affine.d, affine.e, y), self.crs)

    def reproject_to_pixels(self, points: Array, crs: str, near_pixel: Array) -> Array:
        """Convert (..., 2) coordinates in another `crs` to pixel positions.

        Longitudes repeat every 360 degrees; of those positions, the one closest to `near_pixel` is returned.
        """
        map_points = points if crs == self.crs else reproject_points(points, crs, self.crs)
        if CRS.from_user_input(self.crs).is_geographic:
            turns = ((map_points[..., :1] - self.to_map(near_pixel)[0]) / 360).round()
            map_points = map_points - turns * (360, 0)
        return self.to_pixels(map_points)

    def to_other_pixels(self, points: Array, other: "Georeference") -> Array:
        """Convert (..., 2) pixel positions to those of a nearby raster with the georeference `other`."""
        return other.reproject_to_pixels(self.to_map(points), self.crs, np.zeros(2))

    def to_longitude_latitude(self, points: Array) -> Array:
        """Convert (..., 2) pixel positions to longitude and latitude in degrees.

        A geostationary scene also shows space. A position there moves toward the CRS's origin, to the Earth's limb.
        """
        map_points = self.to_map(points).reshape(-1, 2)
        geographic = _reproject_or_nan(map_points, self.crs)
        for index in np.flatnonzero(np.isnan(geographic[:, 0])):
            geographic[index] = _find_limb(map_points[index], self.crs)
        return geographic.reshape(points.shape)


def _apply_affine(affine: Affine, points: Array) -> Array:
    matrix = np.reshape(affine[:6], (2, 3))
    return points.astype(np.float64) @ matrix[:, :2].T + matrix[:, 2]


class ReprojectionError(SkyoloError):
    """Some coordinates lie outside the domain of their CRS."""


def reproject_points(points: Array, source: str, target: str) -> Array:
    """Convert (..., 2) points from the CRS `source` to `target`. Easting or longitude is first in any CRS."""
    if not points.size:
        return points
    try:
        reprojected = warp.transform(CRS.from_user_input(source), CRS.from_user_input(target), *points.reshape(-1, 2).T)
    except (CPLE_BaseError, CRSError) as error:
        raise ReprojectionError(f"its coordinates do not fit its CRS ({error})") from error
    return np.stack(reprojected, 1).reshape(points.shape)


def _reproject_or_nan(points: Array, crs: str) -> Array:
    """Convert (n, 2) map points to longitude and latitude; NaN for each one outside the domain of `crs`."""
    try:
        geographic = reproject_points(points, crs, LONGITUDE_LATITUDE)
    except ReprojectionError:
        # One such point fails the whole call, so halve the input until it is alone.
        if len(points) == 1:
            return np.full((1, 2), np.nan)
        return np.concatenate([_reproject_or_nan(half, crs) for half in np.array_split(points, 2)])
    return np.where(np.isfinite(geographic).all(1, keepdims=True), geographic, np.nan)


def _find_limb(point: Array, crs: str) -> Array:
    """Return the longitude and latitude of the last point on the globe between the origin of `crs` and `point`."""
    limb = reproject_points(np.zeros(2), crs, LONGITUDE_LATITUDE)
    inside, outside = 0.0, 1.0
    for _ in range(BISECTION_STEPS):
        middle = (inside + outside) / 2
        (geographic,) = _reproject_or_nan(point[None] * middle, crs)
        if np.isnan(geographic[0]):
            outside = middle
        else:
            inside, limb = middle, geographic
    return limb


def has_geotransform(dataset: Any) -> bool:
    """Return whether an open rasterio dataset has an invertible transform to map coordinates."""
    return not (dataset.transform.is_identity or dataset.transform.is_degenerate)


def read_georeference(dataset: Any, path: Path, orientation: Orientation) -> tuple[Georeference | None, str | None]:
    """Return the georeference of an open dataset's upright image, or None and the reason."""
    if not has_geotransform(dataset):
        if dataset.gcps[0] or dataset.rpcs:
            return None, "it has only control points or RPCs (warp it with gdalwarp)"
        return None, "it is not georeferenced"
    stored_size = dataset.width, dataset.height
    # A geotransform describes the stored pixels, because GDAL ignores the orientation.
    matrix = np.reshape(dataset.transform, (3, 3)) @ orientation.to_stored_matrix(stored_size)
    try:
        crs = dataset.crs
        if not crs and (projection_files := find_projection_files(path)):
            crs = CRS.from_wkt(read_bytes(projection_files[0], MAX_PROJECTION_BYTES).decode("utf-8-sig").strip())
        if not crs:
            return None, f"it has map coordinates but no CRS (put the CRS's WKT in {path.with_suffix('.prj').name})"
        georeference = Georeference(Affine(*matrix[:2].ravel().tolist()), crs.to_wkt())
        center = georeference.to_map(np.array(orientation.orient_size(stored_size)) / 2)
        center = reproject_points(center, georeference.crs, LONGITUDE_LATITUDE)
    except (SkyoloError, CRSError, UnicodeDecodeError):
        return None, "its CRS cannot be converted to longitude and latitude"
    if np.isfinite(center).all() and abs(center[1]) <= 90:
        return georeference, None
    return None, "its coordinates do not fit its CRS"


def read_sidecar_georeference(path: Path, orientation: Orientation) -> tuple[Georeference | None, str | None]:
    """Return a photo's georeference, or None and the reason; no reason if its sidecars have no coordinates."""

    def read_dataset() -> tuple[Georeference | None, str | None]:
        with open_local(path) as dataset:
            has_coordinates = has_geotransform(dataset) or dataset.gcps[0] or dataset.rpcs
            return read_georeference(dataset, path, orientation) if has_coordinates else (None, None)

    try:
        return run_gdal(read_dataset, path, "its sidecars")
    except SkyoloError as error:
        return None, f"its sidecars cannot be used ({str(error).rstrip('.')})"
