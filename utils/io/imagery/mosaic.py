"""Reading several georeferenced rasters as one scene."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from rasterio import warp

from utils.core.errors import SkyoloError, import_optional
from utils.core.types import Array, Window
from utils.io.imagery.bands import UNDEFINED, BandConfig
from utils.io.imagery.base import BandReader
from utils.io.imagery.local_gdal import run_gdal
from utils.io.imagery.raster import MAX_RASTER_SIZE
from utils.io.imagery.raster_groups import choose_finest_raster, locate_outlines, trace_outline
from utils.transforms.image import get_window_size

MAX_OPEN_MEMBERS = 8
ALIGNMENT_TOLERANCE = 0.1  # pixels; a member that is this close to the mosaic's grid is copied, not resampled
RESAMPLING_MARGIN = 2  # pixels of a member around the part that is resampled


class MosaicReader(BandReader):
    """Rasters in any CRS and resolution, on the pixel grid of the finest. They share one contrast stretch.

    Where `members` overlap, each pixel comes from the first one that has data there.
    """

    reads_windows = True

    def __init__(self, members: Sequence[BandReader], band_config: BandConfig) -> None:
        name = f"{members[0].name} and {len(members) - 1:,} more"
        super().__init__(name, replace(band_config, bands=None))  # each member selects its own bands
        self._shapely = shapely = import_optional("shapely", "gis")
        self._members, self.is_deep = members, members[0].is_deep
        for member in members:
            if member.is_deep != self.is_deep:
                raise SkyoloError(
                    f"--merge: only one of {members[0].name} and {member.name} has 8-bit values, so they cannot share "
                    "a contrast stretch. Convert them to one data type."
                )
        grid = choose_finest_raster(members).get_georeference()
        outlines = locate_outlines(members, grid)
        origin = np.floor(outlines.min((0, 1)) + ALIGNMENT_TOLERANCE)
        self._outlines = outlines - origin
        width, height = np.ceil(self._outlines.max((0, 1)) - ALIGNMENT_TOLERANCE).astype(int).tolist()
        if max(width, height) > MAX_RASTER_SIZE:
            raise SkyoloError(
                f"--merge: {name} span {width} x {height} pixels; the limit is {MAX_RASTER_SIZE:,} a side."
            )
        self._set_layout((width, height), (UNDEFINED,) * band_config.channels)
        self.georeference = grid.move_origin(origin)
        self.footprints: Array = shapely.polygons(self._outlines)
        """Each member's shapely polygon, in the mosaic's pixels."""
        self._tree = shapely.STRtree(self.footprints)
        self._open_members: OrderedDict[BandReader, None] = OrderedDict()
        self._open_members_lock = threading.Lock()

    def is_window_absent(self, window: Window) -> bool:
        return not self._find_members(window)

    def close(self) -> None:
        self._close_members(0)

    def _find_members(self, window: Window) -> list[int]:
        """Return the sorted indices of the members that cover the center of a pixel of `window`."""
        left, top, right, bottom = window
        centers = self._shapely.box(left + 0.49, top + 0.49, right - 0.49, bottom - 0.49)
        return sorted(self._tree.query(centers, "intersects").tolist())

    def _close_members(self, kept_count: int) -> None:
        """Close all but the `kept_count` members that were read last. Each holds a file handle and decoded blocks."""
        with self._open_members_lock:
            while len(self._open_members) > kept_count:
                self._open_members.popitem(last=False)[0].close()

    def _read_values(self, window: Window) -> tuple[Array, Array | None]:
        width, height = get_window_size(window)
        values, is_valid = np.zeros((height, width, self.band_count), np.uint8), np.zeros((height, width), bool)
        for index in self._find_members(window):
            (left, top, right, bottom), member_values, is_member_valid = self._read_member(index, window)
            region = np.s_[top - window[1] : bottom - window[1], left - window[0] : right - window[0]]
            values = values.astype(np.result_type(values, member_values), copy=False)
            if is_member_valid is None and not is_valid[region].any():
                values[region], is_valid[region] = member_values, True
                continue
            # Zero in every band is often a border that is not declared as nodata, so a later member may replace it.
            is_replaced = np.asarray(~values[region].any(2))
            if is_member_valid is not None:
                is_replaced &= is_member_valid
            np.copyto(values[region], member_values, where=is_replaced[..., None])
            is_valid[region] |= is_replaced
        return values, is_valid

    def _read_member(self, index: int, window: Window) -> tuple[Window, Array, Array | None]:
        """Return the part of `window` around member `index`, and the values and valid pixels that it has there."""
        member, outline = self._members[index], self._outlines[index]
        offsets = outline - trace_outline(member.full_window)
        offset = offsets[0].round().astype(int)
        if np.abs(offsets - offset).max() <= ALIGNMENT_TOLERANCE:
            part = _clip_window(offset, offset + member.size, window)
            left, top, right, bottom = (part - np.tile(offset, 2)).tolist()
            values, is_valid = member.read_unstretched((left, top, right, bottom))
        else:
            part = _clip_window(outline.min(0) - RESAMPLING_MARGIN, outline.max(0) + RESAMPLING_MARGIN, window)
            values, is_valid = self._resample_member(member, part)
        with self._open_members_lock:
            self._open_members[member] = None
            self._open_members.move_to_end(member)
        self._close_members(MAX_OPEN_MEMBERS)
        return part, values, is_valid

    def _resample_member(self, member: BandReader, window: Window) -> tuple[Array, Array]:
        """Return the values of `member` on the pixels of the mosaic's `window`, and which of them are valid."""
        source, target = member.get_georeference(), self.get_georeference()
        outline = target.to_other_pixels(trace_outline(window), source)
        lows, highs = outline.min(0) - RESAMPLING_MARGIN, outline.max(0) + RESAMPLING_MARGIN
        source_window = _clip_window(lows, highs, member.full_window)
        resampled = np.full((self.band_count, *get_window_size(window)[::-1]), np.nan, np.float32)
        if min(get_window_size(source_window)) <= 0:  # `window` has only a corner of the member's bounding box
            return np.zeros((*resampled.shape[1:], self.band_count), np.uint8), np.zeros(resampled.shape[1:], bool)
        values, is_valid = member.read_unstretched(source_window)
        planes = values.transpose(2, 0, 1).astype(np.float32, order="C")
        if is_valid is not None:
            planes[:, ~is_valid] = np.nan
        kwargs = {
            "src_transform": source.move_origin(source_window[:2]).affine,
            "dst_transform": target.move_origin(window[:2]).affine,
            "src_crs": source.crs,
            "dst_crs": target.crs,
            "src_nodata": np.nan,
            "resampling": warp.Resampling.bilinear,
        }
        run_gdal(lambda: warp.reproject(planes, resampled, **kwargs), member.name, "it in the CRS of the other rasters")
        is_covered = np.asarray(np.isfinite(resampled).all(0))
        resampled = np.nan_to_num(resampled if values.dtype.kind == "f" else resampled.round())
        return resampled.transpose(1, 2, 0).astype(values.dtype), is_covered


def _clip_window(lows: Array, highs: Array, window: Window) -> Window:
    """Return the whole pixels of `window` that the rectangle from the (x, y) `lows` to `highs` overlaps."""
    left, top = np.floor(lows).clip(window[:2], window[2:]).astype(int).tolist()
    right, bottom = np.ceil(highs).clip(window[:2], window[2:]).astype(int).tolist()
    return left, top, right, bottom
