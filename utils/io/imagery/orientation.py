"""The one orientation rule: the EXIF or TIFF tag, else the XMP property, else the pixels as they are stored."""

import io
import re
from dataclasses import dataclass

import numpy as np

from utils.core.types import Array, Size, Window
from utils.io.imagery.tiff_tags import ORIENTATION, TiffDirectory, read_tiff_directories

EXIF_PREFIX = b"Exif\0\0"
XMP_ORIENTATION = re.compile(rb"""tiff:Orientation\s*(?:=\s*["']|>)\s*([1-8])""")


@dataclass(frozen=True)
class Orientation:
    """The steps from the stored pixels to the upright image: first the flips, then the transposition."""

    flips_x: bool = False
    flips_y: bool = False
    transposes: bool = False

    def orient_size(self, stored_size: Size) -> Size:
        """Return the upright width and height."""
        return (stored_size[1], stored_size[0]) if self.transposes else stored_size

    def orient_pixels(self, pixels: Array) -> Array:
        """Return an upright view of a (height, width, ...) array."""
        flipped = pixels[:: -1 if self.flips_y else 1, :: -1 if self.flips_x else 1]
        return flipped.swapaxes(0, 1) if self.transposes else flipped

    def to_stored_window(self, window: Window, stored_size: Size) -> Window:
        """Convert a window of the upright image to one of the stored image."""
        left, top, right, bottom = window
        if self.transposes:
            left, top, right, bottom = top, left, bottom, right
        if self.flips_x:
            left, right = stored_size[0] - right, stored_size[0] - left
        if self.flips_y:
            top, bottom = stored_size[1] - bottom, stored_size[1] - top
        return left, top, right, bottom

    def to_stored_matrix(self, stored_size: Size) -> Array:
        """Return the 3 x 3 matrix from an upright position (x, y, 1) to the stored one."""
        x_row = (-1, 0, stored_size[0]) if self.flips_x else (1, 0, 0)
        y_row = (0, -1, stored_size[1]) if self.flips_y else (0, 1, 0)
        flips = np.array([x_row, y_row, (0, 0, 1)], np.float64)
        return flips[:, [1, 0, 2]] if self.transposes else flips


UPRIGHT = Orientation()
ORIENTATIONS = {
    1: UPRIGHT,
    2: Orientation(flips_x=True),
    3: Orientation(flips_x=True, flips_y=True),
    4: Orientation(flips_y=True),
    5: Orientation(transposes=True),
    6: Orientation(flips_y=True, transposes=True),
    7: Orientation(flips_x=True, flips_y=True, transposes=True),
    8: Orientation(flips_x=True, transposes=True),
}


def choose_orientation(directory: TiffDirectory | None, xmp: bytes = b"") -> Orientation:
    """Return the orientation in a TIFF's or an EXIF block's first `directory`, else the one in the XMP packet."""
    if directory and ORIENTATION in directory.integers:
        return ORIENTATIONS.get(directory.integers[ORIENTATION], UPRIGHT)
    match = XMP_ORIENTATION.search(xmp or (directory.xmp if directory else b""))
    return ORIENTATIONS[int(match[1])] if match else UPRIGHT


def parse_orientation(exif: bytes, xmp: bytes) -> Orientation:
    """Return the orientation of a photo with these metadata blocks, either of which may be empty or corrupt."""
    directories = read_tiff_directories(io.BytesIO(exif.removeprefix(EXIF_PREFIX)))
    return choose_orientation(next(directories, None), xmp)
