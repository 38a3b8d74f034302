"""Telling a truncated video from a complete one by the sizes that its container declares."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

MATROSKA_SIGNATURE = b"\x1a\x45\xdf\xa3"
MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
MP4_MEDIA_BOXES = (b"moov", b"moof", b"mdat")
UNKNOWN_RIFF_SIZE = 0xFFFFFFFF  # from an encoder that wrote to a pipe
ZERO_TAIL_BYTES = 4096


def is_truncated(path: Path) -> bool:
    """Return whether an MP4, MOV, AVI, Matroska or WebM file ends early, or any video's end was never filled in."""
    with path.open("rb") as file:
        file_size, header = os.fstat(file.fileno()).st_size, file.read(8)
        file.seek(max(file_size - ZERO_TAIL_BYTES, 0))
        if not any(file.read()):  # an unfinished download into a preallocated file
            return True
        file.seek(0)
        try:
            if header.startswith(b"RIFF"):
                return _read_avi_size(file) > file_size
            if header.startswith(MATROSKA_SIGNATURE):
                return _read_matroska_size(file) > file_size
            return header[4:] in MP4_FIRST_BOXES and _read_mp4_size(file, file_size) > file_size
        except struct.error:  # the file ends inside a header
            return True


def _read_avi_size(file: BinaryIO) -> int:
    """An AVI file is one RIFF chunk for each gigabyte or so."""
    end = 0
    while file.read(4) == b"RIFF" and (size := struct.unpack("<I", file.read(4))[0]) != UNKNOWN_RIFF_SIZE:
        end = file.tell() + size
        file.seek(end + size % 2)
    return end


def _read_matroska_size(file: BinaryIO) -> int:
    """The EBML header and the segment each have a 4-byte ID, then a size whose leading zero bits give its length."""
    end = 0
    for _ in range(2):
        file.seek(end + 4)
        (first_byte,) = struct.unpack("B", file.read(1))
        length = 9 - first_byte.bit_length()
        mask = (1 << 7 * length) - 1
        size = int.from_bytes(bytes([first_byte]) + file.read(length - 1)) & mask
        if size == mask:  # unknown, as in a live recording
            break
        end = file.tell() + size
    return end


def _read_mp4_size(file: BinaryIO, file_size: int) -> int:
    """Return the end of the last box that holds media. Cameras append other data, which need not be boxes."""
    offset = end = 0
    while offset + 8 <= file_size:
        file.seek(offset)
        size, box_type = struct.unpack(">I4s", file.read(8))
        if size == 1:
            (size,) = struct.unpack(">Q", file.read(8))
        if size < 8:  # 0 means the rest of the file
            break
        offset += size
        if box_type in MP4_MEDIA_BOXES:
            end = offset
    return end
