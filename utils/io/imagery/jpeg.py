"""Reading JPEG files. Pillow cannot read the header of a large one unless its process-wide size limit is lifted."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

import cv2
import numpy as np
import simplejpeg

from utils.core.types import Array, Size
from utils.io.imagery.orientation import EXIF_PREFIX, Orientation, parse_orientation

JPEG_SIGNATURE = b"\xff\xd8\xff"
XMP_PREFIX = b"http://ns.adobe.com/xap/1.0/\0"
# Marker codes, from table B.1 of ITU-T T.81.
START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
APP0, APP1, START_OF_SCAN = 0xE0, 0xE1, 0xDA
SEQUENTIAL_FRAME_MARKERS = (0xC0, 0xC1)
FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
MARKERS_WITHOUT_PAYLOAD = frozenset({0x00, 0x01, 0xFF, *range(0xD0, 0xDA)})
SEQUENTIAL_SCAN_PARAMETERS = bytes([0, 63, 0])  # all 64 coefficients, at full precision
MAX_PADDING_BYTES = 32


@dataclass(frozen=True)
class JpegHeader:
    """The stored width and height, the bits of each sample, and the orientation of a JPEG."""

    size: Size
    bit_depth: int
    component_count: int
    orientation: Orientation


def _read_segments(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each segment's marker and payload up to the first scan's, and leave `file` at that scan's data."""
    file.seek(0)
    previous = b""
    while current := file.read(1):
        if previous == b"\xff" and current[0] not in MARKERS_WITHOUT_PAYLOAD:
            length = int.from_bytes(file.read(2), "big")
            yield current[0], file.read(max(length - 2, 0))
            if current[0] == START_OF_SCAN:
                return
        previous = current
    raise ValueError("the JPEG ends before its first scan")


def read_jpeg_header(file: BinaryIO) -> JpegHeader:
    """Read the segments before the first scan. Raises ValueError or struct.error if they are corrupt."""
    frame = exif = xmp = b""
    for marker, payload in _read_segments(file):
        if marker in FRAME_MARKERS:
            frame = payload
        elif marker == APP1 and payload.startswith(EXIF_PREFIX):
            exif = exif or payload
        elif marker == APP1 and payload.startswith(XMP_PREFIX):
            xmp = payload
    bit_depth, height, width, component_count = struct.unpack_from(">BHHB", frame)
    return JpegHeader((width, height), bit_depth, component_count, parse_orientation(exif, xmp))


def decode_jpeg(content: bytes) -> Array:
    """Return the stored pixels as (height, width, 3) RGB. Raises ValueError if the data is truncated or corrupt.

    libjpeg only warns about damaged data, and OpenCV and Pillow then return displaced pixels. simplejpeg raises.
    """
    try:
        return simplejpeg.decode_jpeg(content, strict=True)
    except ValueError:
        return _decode_irregular_jpeg(content)


def _decode_irregular_jpeg(content: bytes) -> Array:
    """Decode a JPEG that has intact pixel data but one of the harmless defects that libjpeg also warns about."""
    file = io.BytesIO(content)
    header = _rewrite_header(file)
    scans, end_marker, _ = file.read().partition(END_OF_IMAGE)
    try:
        simplejpeg.decode_jpeg_header(header + scans + end_marker)
    except ValueError:  # simplejpeg supports only the usual chroma subsampling factors
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        if pixels is None:
            raise
        return pixels
    # Some cameras pad the last scan. Without the padding, the decoder must end exactly at the marker.
    for padding_length in range(MAX_PADDING_BYTES + 1):
        with suppress(ValueError):
            return simplejpeg.decode_jpeg(header + scans[: len(scans) - padding_length] + end_marker, strict=True)
    raise ValueError("its compressed data does not match its size")


def _rewrite_header(file: BinaryIO) -> bytes:
    """Return the header without bytes between segments, JFIF's version, and wrong scan parameters (Samsung's)."""
    header, is_sequential = bytearray(START_OF_IMAGE), False
    for marker, payload in _read_segments(file):
        is_sequential |= marker in SEQUENTIAL_FRAME_MARKERS
        if marker == START_OF_SCAN and is_sequential:
            payload = payload[:-3] + SEQUENTIAL_SCAN_PARAMETERS
        if marker != APP0:
            header += struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload
    return bytes(header)
