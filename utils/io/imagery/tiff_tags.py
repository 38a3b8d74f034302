"""The few TIFF tags that GDAL does not expose. An EXIF block has the same layout as a TIFF file."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from utils.io.input_errors import InputFileError

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
SUBFILE_TYPE, WIDTH, HEIGHT, ORIENTATION, XMP = 254, 256, 257, 274, 700
REDUCED_RESOLUTION, TRANSPARENCY_MASK = 1, 4  # bits of SUBFILE_TYPE
INTEGER_FORMATS = {3: "H", 4: "I", 16: "Q"}  # by TIFF field type
MAX_DIRECTORIES = 256
MAX_ENTRIES = 4096
MAX_XMP_BYTES = 1 << 20
MAX_THUMBNAIL_SIZE = 256


@dataclass(frozen=True)
class TiffDirectory:
    """One image file directory (IFD): a page, an overview or a mask."""

    integers: dict[int, int]
    """The values of the tags that hold a single integer, by tag."""
    xmp: bytes


def read_tiff_directories(file: BinaryIO) -> Iterator[TiffDirectory]:
    """Yield the directories of a TIFF or BigTIFF, up to the first corrupt one; none for any other format."""
    file.seek(0)
    signature = file.read(4)
    if signature not in TIFF_SIGNATURES:
        return
    byte_order = "<" if signature.startswith(b"II") else ">"
    is_bigtiff = b"+" in signature
    count_format, offset_format, value_bytes = ("Q", "Q", 8) if is_bigtiff else ("H", "I", 4)

    def read_fields(field_format: str) -> tuple:
        return struct.unpack(byte_order + field_format, file.read(struct.calcsize(byte_order + field_format)))

    with suppress(struct.error, OSError, OverflowError, ValueError):
        file.seek(value_bytes)
        (offset,) = read_fields(offset_format)
        visited = {0}
        while offset not in visited and len(visited) <= MAX_DIRECTORIES:
            visited.add(offset)
            file.seek(offset)
            entry_count = min(read_fields(count_format)[0], MAX_ENTRIES)
            entries = [read_fields(f"HH{offset_format}{value_bytes}s") for _ in range(entry_count)]
            next_offset = file.read(value_bytes)
            integers, xmp = {}, b""
            for tag, field_type, count, value in entries:
                if count == 1 and field_type in INTEGER_FORMATS:
                    (integers[tag],) = struct.unpack_from(byte_order + INTEGER_FORMATS[field_type], value)
                elif tag == XMP:
                    file.seek(struct.unpack(byte_order + offset_format, value)[0])
                    xmp = file.read(min(count, MAX_XMP_BYTES))
            yield TiffDirectory(integers, xmp)
            (offset,) = struct.unpack(byte_order + offset_format, next_offset)


def check_single_page(path: Path, directories: list[TiffDirectory]) -> None:
    """Raise SkyoloError unless the first directory, which is the one that GDAL reads, is the file's only image."""
    if not directories:
        return
    first, *others = directories
    if first.integers.get(SUBFILE_TYPE, 0) & REDUCED_RESOLUTION:
        raise InputFileError(path, "its first image is only a preview, as in a raw file. Export it as TIFF or JPEG.")
    if not all(_is_derived_image(other, first) for other in others):
        raise InputFileError(path, "a TIFF with several pages. Save each page as a file, or the pages as bands.")


def _is_derived_image(directory: TiffDirectory, first: TiffDirectory) -> bool:
    """Whether `directory` is a mask, an overview or a thumbnail of `first`. Cameras often omit SUBFILE_TYPE."""
    if directory.integers.get(SUBFILE_TYPE, 0) & (REDUCED_RESOLUTION | TRANSPARENCY_MASK):
        return True
    size, first_size = (max(image.integers.get(tag, 0) for tag in (WIDTH, HEIGHT)) for image in (directory, first))
    return size <= min(MAX_THUMBNAIL_SIZE, first_size // 4)
