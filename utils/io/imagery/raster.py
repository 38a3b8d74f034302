"""Rasters of any size, depth and band count, read a window at a time through rasterio."""

import itertools
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from rasterio.enums import MaskFlags

from utils.core.errors import SkyoloError
from utils.core.types import Array, Size, Window
from utils.io.imagery.bands import ALPHA, RGB, BandConfig
from utils.io.imagery.base import MAX_DECODED_PIXELS, BandReader
from utils.io.imagery.georeference import read_georeference
from utils.io.imagery.local_gdal import Result, open_local, run_gdal
from utils.io.imagery.masks import match_color
from utils.io.imagery.orientation import choose_orientation
from utils.io.imagery.tiff_tags import TiffDirectory, check_single_page, read_tiff_directories
from utils.io.input_errors import InputFileError
from utils.transforms.image import get_window_size

MAX_RASTER_SIZE = 2_000_000
MAX_PIXELS = 1 << 38
MIN_CACHE_BYTES = 64 << 20
CACHED_WINDOWS = 3


class RasterFile:
    """A dataset that opens on demand, serves one thread at a time, and bounds its use of GDAL's block cache.

    The size of that cache is a setting of the whole process, so it is not changed. Closing a dataset frees its blocks.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._dataset: Any = None
        self._cached_blocks: set[tuple[int, int]] = set()
        self._max_cached_blocks = 0

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return RasterFile, (self._path,)

    def read_directories(self) -> list[TiffDirectory]:
        """Return the file's TIFF directories; none for another format."""
        with self._path.open("rb") as file:
            return list(read_tiff_directories(file))

    def _open_dataset(self, driver: str | None = None) -> Any:
        return open_local(self._path, driver)

    def run_operation(
        self, operation: Callable[[Any], Result], description: str, window: Window | None = None
    ) -> Result:
        """Call `operation` with the open dataset. It reads `window`, which `description` names in an error."""

        def run_locked() -> Result:
            with self._lock:
                if self._dataset is None:
                    self._dataset = self._open_dataset()
                if window:
                    self._reserve_cache(window)
                return operation(self._dataset)

        return run_gdal(run_locked, self._path, description)

    def _reserve_cache(self, window: Window) -> None:
        height, width = self._dataset.block_shapes[0]
        blocks = set(itertools.product(*_find_block_ranges(window, (width, height))))
        block_bytes = width * height * sum(np.dtype(dtype).itemsize for dtype in self._dataset.dtypes)
        # In a file of strips, a whole row of windows reads the same blocks, which must all stay cached.
        self._max_cached_blocks = max(
            self._max_cached_blocks, MIN_CACHE_BYTES // block_bytes, CACHED_WINDOWS * len(blocks)
        )
        self._cached_blocks |= blocks
        if len(self._cached_blocks) > self._max_cached_blocks:
            driver = self._dataset.driver
            self.close()
            self._dataset, self._cached_blocks = self._open_dataset(driver), blocks

    def close(self) -> None:
        with self._lock:
            if self._dataset is not None:
                self._dataset.close()
            self._dataset, self._cached_blocks = None, set()


class RasterReader(BandReader):
    """A TIFF or another format that GDAL reads. Only the blocks of the requested window are decoded."""

    reads_windows = True

    def __init__(self, path: Path, band_config: BandConfig, file: RasterFile | None = None) -> None:
        """With a `file`, which supplies the dataset, `path` is only the name in messages."""
        super().__init__(path, band_config)
        self.path = path
        self._file = file or RasterFile(path)
        self._stored_blocks: Array | None = None
        try:
            tags = self._file.run_operation(self._read_header, "its header")
            self._set_layout(self._stored_size, tags, self._orientation)
        except SkyoloError:
            self.close()
            raise
        self.is_deep = self._palette is None and any(self._dtypes[band - 1] != "uint8" for band in self._bands)

    def _read_header(self, dataset: Any) -> tuple[str, ...]:
        """Keep the dataset's properties, and return the color tag of each band."""
        directories = self._file.read_directories()
        check_single_page(self.path, directories)
        _check_dataset(self.path, dataset)
        self._orientation = choose_orientation(directories[0] if directories else None)
        self._stored_size = dataset.width, dataset.height
        self._block_size = dataset.block_shapes[0][::-1]
        self._dtypes, self._nodata, self._mask_flags = dataset.dtypes, dataset.nodatavals, dataset.mask_flag_enums
        self._may_be_sparse = dataset.driver == "GTiff"
        self._bit_depth = int(dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8))
        self._is_inverted = "MINISWHITE" in dataset.tags(ns="IMAGE_STRUCTURE") and dataset.dtypes[0].startswith("uint")
        self.georeference, self.missing_georeference_reason = read_georeference(
            dataset, Path(dataset.name), self._orientation
        )
        tags = tuple(tag.name for tag in dataset.colorinterp)
        self._palette = _read_palette(dataset) if tags[0] == "palette" else None
        if self._palette is None:
            return tags
        return (*RGB, ALPHA) if dataset.count == 2 or (self._palette[:, 3] < 255).any() else RGB

    def close(self) -> None:
        self._file.close()

    def _run_window_operation(self, operation: Callable[[Any, Any], Array], window: Window) -> Array:
        """Call `operation` with the dataset and `window` in rasterio's form."""
        left, top, right, bottom = window
        description = f"columns {left}-{right}, rows {top}-{bottom} (is it truncated or corrupt?)"
        return self._file.run_operation(
            lambda dataset: operation(dataset, ((top, bottom), (left, right))), description, window
        )

    def _read_stored_bands(self, bands: tuple[int, ...], window: Window) -> Array:
        if self._palette is not None:
            stored = self._read_file_bands((1, 2)[: len(self._dtypes)], window)
            colors = self._palette[stored[..., 0]]
            if stored.shape[2] == 2:
                colors[..., 3] = stored[..., 1]
            return colors.take([band - 1 for band in bands], 2)
        values = self._read_file_bands(bands, window)
        if values.dtype == np.uint8 and self._bit_depth < 8:
            values = (values * (255 / (2**self._bit_depth - 1))).round().astype(np.uint8)
        return ~values if self._is_inverted and bands[0] == 1 else values  # band 1 is gray; another would be alpha

    def _read_file_bands(self, bands: tuple[int, ...], window: Window) -> Array:
        dtypes = [self._dtypes[band - 1] for band in bands]
        values = np.empty((*get_window_size(window)[::-1], len(bands)), np.result_type(*dtypes))

        def read_into_values(dataset: Any, ranges: Any) -> Array:
            planes = values.transpose(2, 0, 1)  # GDAL interleaves as it copies
            if len(set(dtypes)) == 1:
                dataset.read(bands, window=ranges, out=planes)
            else:  # a VRT of mixed types, which rasterio reads only band by band
                for plane, band in zip(planes, bands, strict=True):
                    plane[...] = dataset.read(band, window=ranges)
            return values

        return self._run_window_operation(read_into_values, window)

    def _read_stored_mask(self, window: Window, values: Array) -> Array | None:
        """Return GDAL's mask. A pixel is valid if any selected band is, so that a saturated color is not nodata."""
        bands = self._bands if self._palette is None else (1,)
        flags = [self._mask_flags[band - 1] for band in bands]
        if any(MaskFlags.all_valid in band_flags or MaskFlags.alpha in band_flags for band_flags in flags):
            return None
        nodata = [self._nodata[band - 1] for band in bands]
        are_values_stored = self._palette is None and self._bit_depth >= 8 and not self._is_inverted
        is_plain_integer = values.dtype.kind in "ui" and are_values_stored
        is_valid = ~match_color(values, nodata) if is_plain_integer and None not in nodata else None
        if is_valid is not None and all(band_flags == [MaskFlags.nodata] for band_flags in flags):
            return is_valid  # what GDAL would compute, without a second read
        mask_bands = bands[:1] if MaskFlags.per_dataset in flags[0] else set(bands)
        mask = self._run_window_operation(
            lambda dataset, ranges: np.any([dataset.read_masks(band, window=ranges) for band in mask_bands], 0), window
        )
        return mask if is_valid is None else mask & is_valid

    def _is_stored_window_absent(self, window: Window) -> bool:
        if not self._may_be_sparse:
            return False
        with self._lock:
            if self._stored_blocks is None:
                self._stored_blocks = self._find_stored_blocks()
        rows, columns = _find_block_ranges(window, self._block_size)
        return not self._stored_blocks[rows.start : rows.stop, columns.start : columns.stop].any()

    def _find_stored_blocks(self) -> Array:
        """Return the (rows, columns) mask of the blocks that a GeoTIFF stores."""
        rows, columns = _find_block_ranges((0, 0, *self._stored_size), self._block_size)
        is_stored = np.ones((len(rows), len(columns)), bool)

        def read_index(dataset: Any) -> None:
            bands = dataset.indexes if dataset.profile.get("interleave") == "band" else (1,)
            for row, column in itertools.product(rows, columns):
                item = f"BLOCK_OFFSET_{column}_{row}"
                is_stored[row, column] = any(dataset.get_tag_item(item, "TIFF", bidx=band) for band in bands)

        self._file.run_operation(read_index, "its index of blocks")
        # A truncated index also gives no offsets, but then reading such a block fails.
        if not is_stored.all():
            row, column = np.argwhere(~is_stored)[-1].tolist()
            left, top = column * self._block_size[0], row * self._block_size[1]
            self._read_file_bands(tuple(range(1, len(self._dtypes) + 1)), (left, top, left + 1, top + 1))
        return is_stored


def _find_block_ranges(window: Window, block_size: Size) -> tuple[range, range]:
    """Return the row indices and the column indices of the blocks that `window` overlaps."""
    (left, top, right, bottom), (width, height) = window, block_size
    return range(top // height, math.ceil(bottom / height)), range(left // width, math.ceil(right / width))


def _check_dataset(path: Path, dataset: Any) -> None:
    if dataset.subdatasets and dataset.driver != "GTiff":
        raise InputFileError(path, "it holds several images. Extract each with gdal_translate -sds.")
    if max(dataset.shape) > MAX_RASTER_SIZE or dataset.width * dataset.height > MAX_PIXELS:
        raise InputFileError(path, f"past the limit of {MAX_RASTER_SIZE:,} pixels a side or {MAX_PIXELS:,} in all.")
    if not dataset.count:
        raise InputFileError(path, "it has no bands.")
    if dataset.block_shapes[0][0] * dataset.block_shapes[0][1] > MAX_DECODED_PIXELS:
        raise InputFileError(path, f"one block is past {MAX_DECODED_PIXELS:,} pixels. Save it tiled.")
    if any("complex" in dtype for dtype in dataset.dtypes):
        raise InputFileError(path, "it holds complex values. Convert them to amplitude first.")


def _read_palette(dataset: Any) -> Array | None:
    """Return (65536, 4) RGBA colors by index; None if the band is tagged as a palette but has no usable one."""
    if dataset.dtypes[0] not in ("uint8", "uint16"):
        return None
    try:
        colormap = dataset.colormap(1)
    except ValueError:
        return None
    colors = np.full((1 << 16, 4), (0, 0, 0, 255), np.uint8)
    colors[list(colormap)] = list(colormap.values())
    return colors
