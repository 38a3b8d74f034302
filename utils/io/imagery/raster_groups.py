"""Where georeferenced rasters lie relative to each other, in any mix of CRSs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from utils.core.errors import SkyoloError, import_optional
from utils.core.types import Array, Window
from utils.io.imagery.base import ImageReader
from utils.io.imagery.georeference import Georeference, ReprojectionError
from utils.io.imagery.ground_sizes import convert_to_earth_centered
from utils.io.input_errors import InputFileError
from utils.ops.gsd import SCALE_TOLERANCE
from utils.structures.boxes import Boxes

Reader = TypeVar("Reader", bound=ImageReader)

POINTS_PER_SIDE = 8  # a straight side is curved in another CRS
RADIUS_MARGIN = 1.05  # joins rasters that have a small gap between them
MAX_RESOLUTION_RATIO = 10
MAX_IGNORED_OVERLAP = 2  # pixels; rounding to whole pixels makes adjacent rasters overlap this much


def trace_outline(window: Window) -> Array:
    """Return (4 * POINTS_PER_SIDE, 2) points around `window`, from its top left corner."""
    corners = Boxes(window).corners[0]
    return np.linspace(corners, np.roll(corners, -1, 0), POINTS_PER_SIDE, endpoint=False, axis=1).reshape(-1, 2)


def locate_outlines(readers: Sequence[ImageReader], grid: Georeference) -> Array:
    """Return the (n, points, 2) outline of each raster, as `trace_outline` gives it, in the pixels of `grid`."""
    outlines = []
    for reader in readers:
        try:
            outlines.append(reader.get_georeference().to_other_pixels(trace_outline(reader.full_window), grid))
        except ReprojectionError as error:
            raise InputFileError(reader.name, "it cannot be converted to the CRS of the rasters beside it.") from error
    return np.stack(outlines)


def _locate_corners(readers: Sequence[ImageReader]) -> Array:
    """Return each raster's (n, 4, 3) corners, in Earth-centered meters."""
    corners = [
        reader.get_georeference().to_longitude_latitude(Boxes(reader.full_window).corners[0]) for reader in readers
    ]
    return convert_to_earth_centered(np.stack(corners))


def group_adjacent_rasters(readers: Sequence[Reader]) -> list[list[Reader]]:
    """Split `readers` into groups, in order, such that rasters that touch or overlap are in the same one.

    Each raster stands for the sphere around it, so a group may also join rasters that are only close.
    """
    corners = _locate_corners(readers)
    centers = corners.mean(1)
    radii = RADIUS_MARGIN * np.linalg.norm(corners - centers[:, None], axis=2).max(1)
    # If two spheres intersect, the smaller one's center is within twice the radius of the larger one.
    neighbors = KDTree(centers).query_ball_point(centers, 2 * radii)
    first, second = np.repeat(np.arange(len(readers)), list(map(len, neighbors))), np.concatenate(neighbors)
    is_close = np.linalg.norm(centers[first] - centers[second], axis=1) <= radii[first] + radii[second]
    links = coo_array((np.ones(is_close.sum()), (first[is_close], second[is_close])), shape=(len(readers),) * 2)
    groups = defaultdict(list)
    for reader, group_id in zip(readers, connected_components(links, directed=False)[1].tolist(), strict=True):
        groups[group_id].append(reader)
    return list(groups.values())


def choose_finest_raster(readers: Sequence[Reader]) -> Reader:
    """Return the first of the rasters with the smallest pixels. Raises SkyoloError if another's are far larger."""
    corners = _locate_corners(readers)
    areas = np.linalg.norm(np.cross(corners[:, 1] - corners[:, 0], corners[:, 3] - corners[:, 0]), axis=1)
    gsds = np.sqrt(areas / np.prod([reader.size for reader in readers], axis=1, dtype=np.float64))
    finest, coarsest = int(np.argmax(gsds <= gsds.min() * (1 + SCALE_TOLERANCE))), int(gsds.argmax())
    if gsds[coarsest] > MAX_RESOLUTION_RATIO * gsds[finest]:
        raise SkyoloError(
            f"--merge: {readers[coarsest].name} has pixels of {gsds[coarsest]:.3g} m, over {MAX_RESOLUTION_RATIO} "
            f"times the {gsds[finest]:.3g} m of {readers[finest].name}. Run them separately."
        )
    return readers[finest]


def find_overlapping_rasters(readers: Sequence[Reader]) -> tuple[Reader, Reader] | None:
    """Return two of `readers` that cover the same ground, or None if there are no such two."""
    shapely = import_optional("shapely", "gis")
    for group in group_adjacent_rasters(readers):
        footprints = shapely.polygons(locate_outlines(group, group[0].get_georeference()))
        interiors = shapely.buffer(footprints, -MAX_IGNORED_OVERLAP / 2 - 0.01, join_style="mitre")
        tree = shapely.STRtree(interiors)
        for index, interior in enumerate(interiors):
            if other_indices := set(tree.query(interior, "intersects").tolist()) - {index}:
                return group[index], group[min(other_indices)]
    return None
