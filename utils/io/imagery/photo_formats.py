"""Headers and decoders of the formats that are decoded whole: JPEG, PNG, WebP and the like, and PIL images."""

import importlib
import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import Image

from utils.core.errors import get_first_line
from utils.core.types import Array, Size
from utils.io.imagery.bands import ALPHA, GRAY, RGB
from utils.io.imagery.jpeg import JPEG_SIGNATURE, decode_jpeg, read_jpeg_header
from utils.io.imagery.orientation import Orientation, parse_orientation
from utils.io.input_errors import InputFileError

# Each format's Pillow plugin, with the offset and the alternatives of its signature.
PILLOW_PLUGINS = {
    "Png": (0, (b"\x89PNG",)),
    "WebP": (8, (b"WEBP",)),
    "Avif": (4, (b"ftypavi", b"ftypmif1")),
    "Bmp": (0, (b"BM",)),
    "Gif": (0, (b"GIF8",)),
    "Ppm": (0, (b"P1", b"P2", b"P3", b"P4", b"P5", b"P6")),
}
GRAY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16L", "I;16B", "I;16N", "F")
SIGNATURE_BYTES = 32
PNG_BIT_DEPTH_OFFSET = 24
PNG_TRAILER_BYTES = 1 << 16
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error, cv2.error)


@dataclass(frozen=True)
class EncodedImage:
    """The content of an image file, in memory. It has the members of `Path` that the decoders use."""

    name: str
    content: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.name

    def open(self, mode: str) -> BinaryIO:
        return io.BytesIO(self.content)

    def read_bytes(self) -> bytes:
        return self.content


@dataclass(frozen=True)
class PhotoHeader:
    """The properties of a photo that are known before it is decoded."""

    format: str
    """JPEG, or Pillow's name of another format."""
    stored_size: Size
    tags: tuple[str, ...]
    """The color tag of each decoded band."""
    orientation: Orientation
    is_deep: bool = False
    transparent_color: int | tuple[int, ...] | None = None
    has_palette: bool = False


@contextmanager
def report_decoding_errors(name: object, description: str = "the image is truncated or corrupt") -> Iterator[None]:
    """Turn the decoders' exceptions into a SkyoloError that names the image."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise InputFileError(name, "past Pillow's size limit for this format. Convert it to a GeoTIFF.") from error
    except DECODING_ERRORS as error:
        reason = getattr(error, "strerror", None) or f"{description} ({get_first_line(error)})"
        raise InputFileError(name, f"{reason}.") from error


def read_photo_header(path: Path | EncodedImage) -> PhotoHeader | None:
    """Return the header; None if the file's content, whatever its suffix, is not in a photo format."""
    with report_decoding_errors(path, "not an image, or a corrupt one"), path.open("rb") as file:
        signature = file.read(SIGNATURE_BYTES)
        if signature.startswith(JPEG_SIGNATURE):
            jpeg = read_jpeg_header(file)
            if jpeg.bit_depth != 8:
                raise InputFileError(path, f"a {jpeg.bit_depth}-bit JPEG. Convert it to a 16-bit TIFF.")
            return PhotoHeader("JPEG", jpeg.size, GRAY if jpeg.component_count == 1 else RGB, jpeg.orientation)
        if (image := _open_with_pillow(file)) is None:
            return None
        if getattr(image, "is_animated", False):
            raise InputFileError(path, "an animation. Save each frame as a file, or convert it to a video.")
        is_deep = False
        if image.format == "PNG":
            is_deep = signature[PNG_BIT_DEPTH_OFFSET] == 16
            image.info.setdefault("exif", _read_trailing_png_exif(file))
        elif image.format == "PPM":
            decoder_arguments = image.tile[0][3]  # ends with the maximum value, if that is not 255
            is_deep = image.mode in ("I", "F") or (isinstance(decoder_arguments, tuple) and decoder_arguments[-1] > 255)
        return describe_pil_image(image, is_deep)


def _open_with_pillow(file: BinaryIO) -> Any:
    """Like Image.open, but without the process-wide size limit, which is below the size of ordinary scenes."""
    file.seek(0)
    signature = file.read(SIGNATURE_BYTES)
    file.seek(0)
    for plugin, (offset, alternatives) in PILLOW_PLUGINS.items():
        if signature.startswith(alternatives, offset):
            try:
                module = importlib.import_module(f"PIL.{plugin}ImagePlugin")
            except ModuleNotFoundError as error:
                raise ValueError(f"Pillow {Image.__version__} does not read {plugin.upper()}; upgrade it") from error
            return getattr(module, f"{plugin}ImageFile")(file)
    return None


def _read_trailing_png_exif(file: BinaryIO) -> bytes:
    """The eXIf chunk after the pixel data, where some encoders put it. Pillow finds it only by decoding."""
    file.seek(max(file.seek(0, 2) - PNG_TRAILER_BYTES, 0))
    before, chunk_type, after = file.read().rpartition(b"eXIf")
    length = int.from_bytes(before[-4:], "big")
    exif, checksum = after[:length], after[length : length + 4]
    return exif if chunk_type and zlib.crc32(chunk_type + exif).to_bytes(4, "big") == checksum else b""


def describe_pil_image(image: Image.Image, is_deep: bool = False) -> PhotoHeader:
    """Return the header that matches the array from `convert_pil_image`."""
    exif = image.info.get("exif") or b""
    if not exif and "Raw profile type exif" in image.info:  # ImageMagick's text chunk: three lines, then hexadecimal
        exif = bytes.fromhex(image.info["Raw profile type exif"].split("\n", 3)[-1])
    xmp = image.info.get("xmp") or image.info.get("XML:com.adobe.xmp") or b""
    orientation = parse_orientation(exif, xmp.encode() if isinstance(xmp, str) else xmp)
    has_palette = image.mode in ("P", "PA")
    transparent_color = None if has_palette else image.info.get("transparency")
    tags = GRAY if image.mode in GRAY_MODES else RGB
    if image.has_transparency_data and transparent_color is None:
        tags += (ALPHA,)
    return PhotoHeader(image.format or "", image.size, tags, orientation, is_deep, transparent_color, has_palette)


def convert_pil_image(image: Image.Image, header: PhotoHeader) -> Array:
    """Return the stored pixels as (height, width, bands), with a band for each of `header.tags`."""
    if not image.mode.startswith(("I", "F")):
        mode = ("L", "LA", "RGB", "RGBA")[len(header.tags) - 1]
        image = image if image.mode == mode else image.convert(mode)
    return np.atleast_3d(np.asarray(image))


def decode_photo(path: Path | EncodedImage, header: PhotoHeader) -> Array:
    """Return the stored pixels as (height, width, bands), with the bands of `header.tags`. A JPEG always has 3."""
    with report_decoding_errors(path):
        if header.format == "JPEG":
            pixels = decode_jpeg(path.read_bytes())
        elif header.is_deep or (header.format == "PNG" and not header.has_palette):
            pixels = _decode_with_opencv(path, header.tags)
        else:
            with path.open("rb") as file:
                if (image := _open_with_pillow(file)) is None:
                    raise ValueError("its format changed")
                pixels = convert_pil_image(image, header)
        height, width = pixels.shape[:2]
        if (width, height) != header.stored_size:
            raise ValueError(f"its header states {header.stored_size}, but its size is {(width, height)}")
    return pixels


def _decode_with_opencv(path: Path | EncodedImage, tags: tuple[str, ...]) -> Array:
    """Unlike Pillow, OpenCV keeps 16-bit color, and needs no copies of a large scene."""
    pixels = cv2.imdecode(np.frombuffer(path.read_bytes(), np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("the decoder stopped early")
    if pixels.ndim == 2:
        return pixels[..., None]
    cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA, dst=pixels)
    return pixels[..., [0, 3]] if tags == (*GRAY, ALPHA) else pixels[..., : len(tags)]
