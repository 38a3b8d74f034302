"""The conversion from stored values to a model's pixels, for photos, rasters and arrays.

In order: orientation, band selection, masks, undeclared fill, contrast, resizing.
"""

import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from utils.core.types import Array, Size, Window
from utils.io.imagery.bands import ALPHA, UNDEFINED, BandConfig, BandMismatchError
from utils.io.imagery.contrast import Stretch, choose_stretch
from utils.io.imagery.masks import find_fill_values, is_alpha_mask, match_fill
from utils.io.imagery.orientation import UPRIGHT, Orientation
from utils.io.imagery.sampling import CELL_COUNT, SampleCell, gather_values, sample_cells
from utils.io.input_errors import InputFileError
from utils.transforms.image import PAD_VALUE, create_canvas, get_window_size, resize_image

if TYPE_CHECKING:
    from utils.io.imagery.georeference import Georeference

MAX_DECODED_PIXELS = 1 << 30
CHUNK_SIZE = (8192, 512)
MAX_UNSPLIT_PIXELS = 1 << 24  # a larger window is read and downscaled in chunks of CHUNK_SIZE
ALPHA_CELL_COUNT = 16


class ImageReader:
    """An image as a model sees it: upright, in its bands, as uint8. It may be read from several threads."""

    size: Size
    """The upright width and height, in pixels."""
    georeference: "Georeference | None" = None
    missing_georeference_reason: str | None = None
    """Why a raster has no georeference."""
    reads_windows = False
    """Whether reading a window is faster than decoding the whole image."""
    is_deep = False
    """Whether its values are not 8-bit, and so need a contrast stretch."""

    def __init__(self, name: object) -> None:
        self.name = name
        self._lock = threading.RLock()

    @property
    def full_window(self) -> Window:
        """The window that covers the image: left, top, right and bottom, in pixels."""
        return 0, 0, *self.size

    def get_georeference(self) -> "Georeference":
        """Return `georeference`. Raises InputFileError, with the reason, if there is none."""
        if self.georeference is None:
            reason = self.missing_georeference_reason or "it is not georeferenced"
            raise InputFileError(self.name, f"its position on the map is needed, but {reason}.")
        return self.georeference

    def read(self, window: Window, size: Size, always_average: bool = False) -> Array:
        """Return `window` as (height, width, channels) uint8, resized to `size`. Pixels with no data are gray."""
        raise NotImplementedError

    def is_window_absent(self, window: Window) -> bool:
        """Return whether the file stores no block of `window`, as in a sparse GeoTIFF."""
        return False

    def prepare_conversion(self) -> None:
        """Compute the masks and the stretch now, so that copies of this reader in other processes use the same ones."""

    def close(self) -> None:
        """Free memory and handles. Reading again reopens the file."""

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key not in ("_lock", "_decoded_pixels")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock(), _decoded_pixels=None)


class BandReader(ImageReader):
    """Converts stored values to a model's pixels. A subclass supplies those values and their declared mask."""

    def __init__(self, name: object, band_config: BandConfig) -> None:
        super().__init__(name)
        self._band_config = band_config
        self._is_prepared = self._is_alpha_checked = False
        self._alpha_band: int | None = None
        self._fill_values: list[float] = []
        self._stretch: Stretch | None = None

    def _set_layout(self, stored_size: Size, tags: tuple[str, ...], orientation: Orientation = UPRIGHT) -> None:
        """Choose the bands, given each band's color tag. A subclass calls this once it can read."""
        self._stored_size, self._tags, self._orientation = stored_size, tags, orientation
        self.size = orientation.orient_size(stored_size)
        try:
            self._bands = self._band_config.choose_bands(tags, self.name)
        except BandMismatchError:
            if self.has_data_in_alpha() is False:
                raise
            self._tags = tuple(UNDEFINED if tag == ALPHA else tag for tag in tags)
            self._bands = self._band_config.choose_bands(self._tags, self.name)

    def _read_stored_bands(self, bands: tuple[int, ...], window: Window) -> Array:
        """Return the one-based `bands` of a stored window, as (height, width, bands). It may be a view."""
        raise NotImplementedError

    def _read_stored_mask(self, window: Window, values: Array) -> Array | None:
        """Return (height, width): where the container declares `values` valid, except by alpha; None if all are."""
        return None

    def _is_stored_window_absent(self, window: Window) -> bool:
        return False

    def is_window_absent(self, window: Window) -> bool:
        return self._is_stored_window_absent(self._to_stored_window(window))

    def _to_stored_window(self, window: Window) -> Window:
        return self._orientation.to_stored_window(window, self._stored_size)

    @property
    def band_count(self) -> int:
        """The number of bands in the image, selected or not."""
        return len(self._tags)

    def has_data_in_alpha(self) -> bool | None:
        """Return whether a band is tagged alpha but is no mask; None if the image is blank, so that it is unknown."""
        if ALPHA not in self._tags:
            return False
        all_bands = tuple(range(1, self.band_count + 1))

        def read_cell(window: Window, step: int) -> SampleCell | None:
            if self.is_window_absent(window):
                return None
            stored = self._read_stored_bands(all_bands, self._to_stored_window(window))
            values = self._orientation.orient_pixels(stored)[::step, ::step].copy()
            is_varied = (values != values[..., :1]).any(2)  # black and white fill look the same in a mask and a band
            return SampleCell(values, is_varied, step) if is_varied.any() else None

        cells = sample_cells(self.size, read_cell, ALPHA_CELL_COUNT)
        return not is_alpha_mask(gather_values(cells)[:, self._tags.index(ALPHA)]) if cells else None

    def prepare_conversion(self) -> None:
        """Compute the masks and the stretch now, so that copies of this reader in other processes use the same ones."""
        with self._lock:
            if self._is_prepared:
                return
            if self.is_deep:
                self._stretch = choose_stretch(self.sample_data(), self._band_config, self.name)
            else:
                self._find_alpha_band()
            self._is_prepared = True

    def _find_alpha_band(self) -> None:
        if ALPHA in self._tags and not self._is_alpha_checked and not self.has_data_in_alpha():
            self._alpha_band = self._tags.index(ALPHA) + 1
        self._is_alpha_checked = True

    def sample_data(self, cell_count: int = CELL_COUNT) -> list[SampleCell]:
        """Find a deep image's mask and undeclared fill, and return a uniform sample of the remaining values."""

        def read_cell(window: Window, step: int) -> SampleCell | None:
            if self.is_window_absent(window):
                return None
            cell = SampleCell.from_window(*self._read_values(window), step)
            return cell if cell.values[cell.is_valid].any() else None

        self._find_alpha_band()
        if not (cells := sample_cells(self.size, read_cell, cell_count)):
            return []
        self._fill_values, fill_candidates = find_fill_values(gather_values(cells))
        cells = [replace(cell, is_valid=cell.is_valid & ~match_fill(cell.values, fill_candidates)) for cell in cells]
        return [cell for cell in cells if cell.is_valid.any()]

    def read(self, window: Window, size: Size, always_average: bool = False) -> Array:
        self.prepare_conversion()
        width, height = get_window_size(window)
        if width * height <= MAX_UNSPLIT_PIXELS or size[0] >= width or size[1] >= height:
            return resize_image(self._read_pixels(window), size, always_average)

        def read_chunk(chunk: Window, chunk_size: Size) -> Array | None:
            return None if self.is_window_absent(chunk) else resize_image(self._read_pixels(chunk), chunk_size, True)

        # Long chunks follow the rows of the upright image, which are nearly always those of the file.
        return read_in_chunks(read_chunk, window, size, CHUNK_SIZE, len(self._bands))

    def read_unstretched(self, window: Window) -> tuple[Array, Array | None]:
        """Return the selected bands of `window` in their own data type, and its valid pixels; None if all are."""
        with self._lock:
            self._find_alpha_band()
        return self._read_values(window)

    def _read_pixels(self, window: Window) -> Array:
        values, is_valid = self._read_values(window)
        if self._fill_values:
            is_data = ~match_fill(values, self._fill_values)
            is_valid = is_data if is_valid is None else is_valid & is_data
        pixels = self._stretch.convert_values(values) if self._stretch else values
        if is_valid is not None and not is_valid.all():
            pixels = np.where(is_valid[..., None], pixels, np.uint8(PAD_VALUE))
        return pixels

    def _read_values(self, window: Window) -> tuple[Array, Array | None]:
        """Return an upright window's bands as (height, width, bands), and its valid pixels; None if all are."""
        stored_window = self._to_stored_window(window)
        values = self._read_stored_bands(self._bands, stored_window)
        declared_mask = self._read_stored_mask(stored_window, values)
        masks = [] if declared_mask is None else [declared_mask]
        if self._alpha_band:
            masks.append(self._read_stored_bands((self._alpha_band,), stored_window)[..., 0] > 0)
        if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
            masks += list(is_finite.transpose(2, 0, 1))
        is_valid = self._orientation.orient_pixels(np.logical_and.reduce(masks)) if masks else None
        return self._orientation.orient_pixels(values), is_valid


def read_in_chunks(
    read_chunk: Callable[[Window, Size], Array | None], window: Window, size: Size, max_chunk_size: Size, channels: int
) -> Array:
    """Return `window` reduced to `size`, from chunks of about `max_chunk_size` source pixels.

    `read_chunk` returns a window at a size, or None to leave it gray.
    """
    width, height = get_window_size(window)
    canvas = create_canvas(size, channels)
    x_step, y_step = width / size[0], height / size[1]
    chunk_size = max(int(max_chunk_size[0] / x_step), 1), max(int(max_chunk_size[1] / y_step), 1)
    for x0, y0, x1, y1 in _split_image(size, chunk_size):
        left, right = (window[0] + round(x * x_step) for x in (x0, x1))
        top, bottom = (window[1] + round(y * y_step) for y in (y0, y1))
        if (pixels := read_chunk((left, top, right, bottom), (x1 - x0, y1 - y0))) is not None:
            canvas[y0:y1, x0:x1] = pixels
    return canvas


def _split_image(size: Size, chunk_size: Size) -> Iterator[Window]:
    for y, x in itertools.product(range(0, size[1], chunk_size[1]), range(0, size[0], chunk_size[0])):
        yield x, y, min(x + chunk_size[0], size[0]), min(y + chunk_size[1], size[1])
