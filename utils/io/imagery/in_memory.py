"""Opening the images that a program holds: arrays, PIL images, encoded bytes, file objects and rasterio datasets."""

import inspect
import sys
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from utils.core.errors import SkyoloError, get_first_line
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.photo_formats import (
    EncodedImage,
    convert_pil_image,
    describe_pil_image,
    read_photo_header,
    report_decoding_errors,
)
from utils.io.imagery.readers import ArrayReader, ImageReader, PhotoReader

MAX_LEADING_BANDS = 4
BYTES_TYPES = (bytes, bytearray, memoryview)


def open_in_memory_image(image: Any, band_config: BandConfig, name: str) -> ImageReader:
    """Open an array, a PIL image, a rasterio dataset, or an image file's content as bytes or a binary file object."""
    if isinstance(image, np.ndarray):
        return _open_array(image, band_config, name)
    if isinstance(image, Image.Image):
        return _open_pil_image(image, band_config, name)
    if _is_rasterio_dataset(image):
        from utils.io.imagery.open_datasets import open_caller_dataset

        return open_caller_dataset(image, band_config)
    if isinstance(image, BYTES_TYPES):
        return _open_encoded_image(EncodedImage(name, bytes(image)), band_config)
    if hasattr(image, "read"):
        return _open_encoded_image(EncodedImage(name, _read_file_object(image, name)), band_config)
    raise SkyoloError(
        f"{name} is {type(image).__name__}. Give a path, an image file's bytes, a binary file object, a PIL image, "
        "a (height, width, channels) array or a rasterio dataset."
    )


def _is_rasterio_dataset(image: object) -> bool:
    module = sys.modules.get("rasterio._io")  # photos do not need GDAL, and a dataset's owner has imported it
    return isinstance(image, getattr(module, "DatasetReaderBase", ()))


def _read_file_object(file: Any, name: str) -> bytes:
    """Return the content of `file` from its current position to its end."""
    if inspect.iscoroutinefunction(file.read):
        raise SkyoloError(f"{name} is an asynchronous file. Give its content: await file.read().")
    try:
        content = file.read()
    except (OSError, ValueError, TypeError) as error:
        raise SkyoloError(f"{name}: cannot read it: {get_first_line(error)}. Open it in mode 'rb'.") from error
    if not isinstance(content, BYTES_TYPES):
        raise SkyoloError(f"{name}: its read() returns {type(content).__name__}, not bytes. Open it in mode 'rb'.")
    if not content:
        raise SkyoloError(f"{name} is empty, or is at its end. If it was read or written before, call its seek(0).")
    return bytes(content)


def _open_encoded_image(image: EncodedImage, band_config: BandConfig) -> ImageReader:
    if not image.content:
        raise SkyoloError(f"{image} is empty: it has 0 bytes.")
    if header := read_photo_header(image):
        return PhotoReader(image, header, band_config)
    from utils.io.imagery.open_datasets import open_encoded_raster

    return open_encoded_raster(image, band_config)


def _open_array(image: np.ndarray, band_config: BandConfig, name: str) -> ImageReader:
    """Open an array of shape (height, width[, bands]) or (bands, height, width)."""
    if image.ndim not in (2, 3) or not image.size or image.dtype.kind not in "uif":
        raise SkyoloError(
            f"{name} is an array of shape {image.shape} and dtype {image.dtype}. "
            "Give a (height, width, channels) array of integers or floats."
        )
    max_band_count = max(MAX_LEADING_BANDS, band_config.channels, *(band_config.bands or ()))
    if image.ndim == 2:
        image = image[..., None]
    elif image.shape[0] <= max_band_count < image.shape[2]:
        image = image.transpose(1, 2, 0)  # bands first, as rasterio reads them
    return ArrayReader(image, band_config, name)


def _open_pil_image(image: Image.Image, band_config: BandConfig, name: object) -> ImageReader:
    if not image.width * image.height:
        raise SkyoloError(f"{name} is an empty PIL image of size {image.size}.")
    with report_decoding_errors(getattr(image, "filename", None) or name):
        image.load()  # before the header is read, because Pillow applies a TIFF's orientation while it loads
        header = describe_pil_image(image)
        pixels = convert_pil_image(image, header)
    return ArrayReader(pixels, band_config, name, replace(header, is_deep=pixels.dtype != np.uint8))
