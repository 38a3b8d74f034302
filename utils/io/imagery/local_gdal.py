"""Calling GDAL so that it reads local image files and nothing else, and so that its global state stays the caller's.

GDAL follows references: a VRT's sources, overview and mask sidecars. Any of them could be a URL or a web service's
description, so each is checked before GDAL sees the file that names it.
"""

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import rasterio
from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError
from rasterio.io import DatasetReader

from utils.core.errors import get_first_line
from utils.io.imagery.jpeg import JPEG_SIGNATURE
from utils.io.imagery.sources import MAX_VRT_BYTES, find_raster_sidecars, is_vrt, list_vrt_sources, read_header
from utils.io.imagery.tiff_tags import TIFF_SIGNATURES
from utils.io.input_errors import InputFileError
from utils.io.xml_files import load_xml

Result = TypeVar("Result")

# What a file starts with, by GDAL driver.
SIGNATURES = {
    "GTiff": b"|".join(map(re.escape, TIFF_SIGNATURES)),
    "JP2OpenJPEG": b"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "HFA": b"EHFA_HEADER_TAG\0",
    "NITF": b"NITF0|NSIF0",
    "PNG": b"\x89PNG",
    "JPEG": JPEG_SIGNATURE,
    "BMP": b"BM",
    "WEBP": b"RIFF....WEBP",
}
# The drivers of web services and tile indexes look for their XML tags anywhere before a header's first NUL.
XML_TAG = re.compile(rb"<[A-Za-z_:]{5}")
MAX_VRT_DEPTH = 8
GDAL_OPTIONS = {
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_VRT_ENABLE_PYTHON": "NO",
    "GDAL_ERROR_ON_LIBJPEG_WARNING": "TRUE",  # a truncated JPEG would otherwise read as gray
    "GDAL_PNG_WHOLE_IMAGE_OPTIM": "NO",  # and a truncated PNG as black
    "GDAL_DISABLE_READDIR_ON_OPEN": "TRUE",  # listing the directory for each file is quadratic
    "GDAL_NUM_THREADS": "1",  # GDAL's worker threads would not see these thread-local options
}


class LocalDataset(DatasetReader):
    """A rasterio dataset that does not warn when it has no georeference."""

    def _has_gcps_or_rpcs(self) -> bool:
        """rasterio asks this only to decide on its NotGeoreferencedWarning, and a warnings filter would be global."""
        return True


@cache
def _get_gdal_executor(process_id: int) -> ThreadPoolExecutor:
    """Return one executor for each `process_id`, because a forked process inherits no threads."""
    return ThreadPoolExecutor(1, thread_name_prefix="skyolo-gdal")


def run_gdal(operation: Callable[[], Result], path: object, description: str) -> Result:
    """Run `operation` under GDAL_OPTIONS. If GDAL fails, raise InputFileError: `path`, cannot read `description`."""

    def run_with_options() -> Result:
        with rasterio.Env(**GDAL_OPTIONS):
            return operation()

    try:
        # rasterio sets options for the whole process from the main thread, but for one thread from any other.
        if threading.current_thread() is threading.main_thread():
            return _get_gdal_executor(os.getpid()).submit(run_with_options).result()
        return run_with_options()
    except (RasterioError, CPLE_BaseError, OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or get_first_line(error.__cause__ or error)
        raise InputFileError(path, f"cannot read {description}: {reason}") from error


def open_local(path: Path, driver: str | None = None) -> Any:
    """Open a dataset within `run_gdal`. Pass the `driver` of an earlier call to skip checking the references again."""
    return LocalDataset(str(path.absolute()), driver=driver or _check_references(path, {}, 0))


def _check_references(path: Path, drivers_by_path: dict[Path, str], depth: int) -> str:
    """Check `path` and every file that it refers to, and return its driver."""
    if path in drivers_by_path:
        return drivers_by_path[path]
    if depth > MAX_VRT_DEPTH:
        raise InputFileError(path, f"rasters refer to each other more than {MAX_VRT_DEPTH} deep, or in a loop.")
    driver = identify_driver(read_header(path), path)
    vrt_sources = list_vrt_sources(path) if driver == "VRT" else []
    for referenced_path in [*find_raster_sidecars(path), *vrt_sources]:
        _check_references(referenced_path, drivers_by_path, depth + 1)
    metadata_file = Path(f"{path}.aux.xml")
    if metadata_file.is_file() and any(
        item.get("key", "").upper() == "OVERVIEW_FILE" for item in load_xml(metadata_file, MAX_VRT_BYTES).iter()
    ):
        raise InputFileError(metadata_file, "it points to overviews in another file. Remove its OVERVIEW_FILE item.")
    drivers_by_path[path] = driver
    return driver


def identify_driver(header: bytes, name: object) -> str:
    """Return the GDAL driver of the image `name`, whose first HEADER_BYTES are `header`."""
    if is_vrt(header):
        return "VRT"
    if not XML_TAG.search(header.partition(b"\0")[0]):
        for driver, signature in SIGNATURES.items():
            if re.match(signature, header, re.DOTALL):
                return driver
    raise InputFileError(
        name,
        "not an image, or a corrupt one: not a GeoTIFF, JPEG 2000, Erdas Imagine, NITF, PNG, JPEG, BMP, WebP "
        "or VRT file.",
    )
