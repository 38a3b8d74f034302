"""Opening any image: arrays, photos that are decoded whole, and rasters that are read a window at a time."""

from pathlib import Path

import numpy as np

from utils.core.types import Array, Window
from utils.io.imagery.bands import ALPHA, GRAY, RGB, UNDEFINED, BandConfig
from utils.io.imagery.base import MAX_DECODED_PIXELS, BandReader, ImageReader
from utils.io.imagery.masks import match_color
from utils.io.imagery.orientation import UPRIGHT
from utils.io.imagery.photo_formats import EncodedImage, PhotoHeader, decode_photo, read_photo_header
from utils.io.imagery.sources import find_georeference_sidecars
from utils.io.input_errors import InputFileError

__all__ = [
    "IMAGE_SUFFIXES",
    "PHOTO_SUFFIXES",
    "RASTER_SUFFIXES",
    "ArrayReader",
    "ImageReader",
    "PhotoReader",
    "open_image",
]

PHOTO_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo", ".pgm", ".png", ".pnm", ".ppm", ".webp"}
)
RASTER_SUFFIXES = frozenset(
    {".btf", ".dng", ".gtif", ".img", ".j2c", ".j2k", ".jp2", ".jpf", ".jpx", ".nitf", ".ntf", ".tif", ".tiff", ".vrt"}
)
IMAGE_SUFFIXES = PHOTO_SUFFIXES | RASTER_SUFFIXES
ARRAY_TAGS = {1: GRAY, 3: RGB, 4: (*RGB, ALPHA)}  # by band count, as GDAL tags 8-bit bands by default


class DecodedImageReader(BandReader):
    """An image whose stored values are one (height, width, bands) array."""

    def __init__(self, name: object, band_config: BandConfig, header: PhotoHeader) -> None:
        super().__init__(name, band_config)
        self._header, self.is_deep = header, header.is_deep
        # A gray image has the same value in red, green and blue, so any choice among those is valid.
        is_gray_as_color = header.tags == GRAY and not header.is_deep and band_config.bands
        self._set_layout(header.stored_size, RGB if is_gray_as_color else header.tags, header.orientation)

    def _get_array(self) -> Array:
        raise NotImplementedError

    def _crop_array(self, window: Window) -> Array:
        left, top, right, bottom = window
        return self._get_array()[top:bottom, left:right]

    def _read_stored_bands(self, bands: tuple[int, ...], window: Window) -> Array:
        values = np.ma.getdata(self._crop_array(window))
        band_count = values.shape[2]
        if bands == tuple(range(1, band_count + 1)):
            return values
        return np.stack([values[..., band - 1 if band_count > 1 else 0] for band in bands], 2)

    def _read_stored_mask(self, window: Window, values: Array) -> Array | None:
        stored = self._crop_array(window)
        if np.ma.is_masked(stored):
            return np.asarray(~np.ma.getmaskarray(stored).all(2))
        if self._header.transparent_color is not None:
            return ~match_color(stored, np.atleast_1d(self._header.transparent_color))
        return None


class ArrayReader(DecodedImageReader):
    """An image in memory: a (height, width, bands) array, which may be a masked one."""

    def __init__(self, pixels: Array, band_config: BandConfig, name: object, header: PhotoHeader | None = None) -> None:
        height, width, band_count = pixels.shape
        tags = ARRAY_TAGS.get(band_count, (UNDEFINED,) * band_count)
        self._pixels = pixels
        header = header or PhotoHeader("", (width, height), tags, UPRIGHT, is_deep=pixels.dtype != np.uint8)
        super().__init__(name, band_config, header)

    def _get_array(self) -> Array:
        return self._pixels


class PhotoReader(DecodedImageReader):
    """A JPEG, PNG or the like, decoded whole on the first read. A sidecar gives it a georeference and nothing else."""

    def __init__(self, path: Path | EncodedImage, header: PhotoHeader, band_config: BandConfig) -> None:
        width, height = header.stored_size
        if not width * height:
            raise InputFileError(path, f"its header states a size of {width} x {height}.")
        if width * height > MAX_DECODED_PIXELS:
            raise InputFileError(
                path,
                f"{width} x {height} is past the limit of {MAX_DECODED_PIXELS:,} pixels for an image that "
                "must be decoded whole. Convert it to a tiled GeoTIFF.",
            )
        self.path = path
        self._decoded_pixels: Array | None = None
        super().__init__(path, band_config, header)
        if isinstance(path, Path) and find_georeference_sidecars(path):
            from utils.io.imagery.georeference import read_sidecar_georeference

            self.georeference, self.missing_georeference_reason = read_sidecar_georeference(path, header.orientation)

    def _get_array(self) -> Array:
        with self._lock:
            if self._decoded_pixels is None:
                self._decoded_pixels = decode_photo(self.path, self._header)
            return self._decoded_pixels

    def close(self) -> None:
        self._decoded_pixels = None


def open_image(path: Path, band_config: BandConfig) -> BandReader:
    """Read an image's header. Its content decides the format, and not its suffix."""
    if header := read_photo_header(path):
        return PhotoReader(path, header, band_config)
    from utils.io.imagery.raster import RasterReader

    return RasterReader(path, band_config)
