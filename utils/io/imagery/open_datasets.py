"""Rasters that are not local files: a dataset that the caller opened, and a TIFF or JPEG 2000 in memory."""

import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError
from rasterio.io import MemoryFile

from utils.core.errors import get_first_line
from utils.core.types import Window
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.local_gdal import LocalDataset, Result, identify_driver
from utils.io.imagery.photo_formats import EncodedImage
from utils.io.imagery.raster import RasterFile, RasterReader
from utils.io.imagery.sources import HEADER_BYTES
from utils.io.imagery.tiff_tags import TiffDirectory, read_tiff_directories
from utils.io.input_errors import InputFileError

IN_MEMORY_DRIVERS = ("GTiff", "JP2OpenJPEG")  # the others can name files on disk, which an upload must not reach

_locks_by_dataset: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""GDAL allows one thread on a dataset at a time, and concurrent calls may be given the same one."""


class _CallerRasterFile(RasterFile):
    """A dataset that the caller opened and will close. It is read under the caller's `rasterio.Env`, not skyolo's."""

    def __init__(self, dataset: Any, name: Path) -> None:
        super().__init__(name)
        self._dataset = dataset
        self._lock = _locks_by_dataset.setdefault(dataset, self._lock)
        self._gdal_options = rasterio.env.getenv() if rasterio.env.hasenv() else {}

    def read_directories(self) -> list[TiffDirectory]:
        return []  # so the orientation tag is ignored, and boxes are in the dataset's own rows and columns

    def run_operation(
        self, operation: Callable[[Any], Result], description: str, window: Window | None = None
    ) -> Result:
        with self._lock:
            if self._dataset.closed:
                raise InputFileError(self._path, "the dataset is closed. Use it inside its `with` block.")
            try:
                if threading.current_thread() is threading.main_thread():
                    return operation(self._dataset)
                # Options, such as credentials, that the caller set on another thread apply to that thread alone.
                with rasterio.Env():
                    rasterio.env.setenv(**self._gdal_options)
                    return operation(self._dataset)
            except (RasterioError, CPLE_BaseError) as error:
                reason = get_first_line(error.__cause__ or error)
                raise InputFileError(self._path, f"cannot read {description}: {reason}") from error

    def close(self) -> None:
        pass


class _EncodedRasterFile(RasterFile):
    """A raster's bytes, in GDAL's in-memory file system."""

    def __init__(self, image: EncodedImage) -> None:
        super().__init__(Path(image.name))
        self._image, self._driver = image, identify_driver(image.content[:HEADER_BYTES], image)
        if self._driver not in IN_MEMORY_DRIVERS:
            raise InputFileError(image, f"the {self._driver} format is read only from a file. Give its path.")
        self._memory_file = MemoryFile(image.content)
        weakref.finalize(self, self._memory_file.close)

    def read_directories(self) -> list[TiffDirectory]:
        return list(read_tiff_directories(self._image.open("rb")))

    def _open_dataset(self, driver: str | None = None) -> Any:
        return LocalDataset(self._memory_file.name, driver=self._driver)


def open_caller_dataset(dataset: Any, band_config: BandConfig) -> RasterReader:
    """Return a reader of an open rasterio `dataset`, which stays open."""
    name = Path(dataset.name.partition("?")[0])  # the query of a signed URL is a credential, and names are logged
    return RasterReader(name, band_config, _CallerRasterFile(dataset, name))


def open_encoded_raster(image: EncodedImage, band_config: BandConfig) -> RasterReader:
    """Return a reader of the bytes of a TIFF or JPEG 2000 file."""
    return RasterReader(Path(image.name), band_config, _EncodedRasterFile(image))
