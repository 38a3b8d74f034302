"""Reading one window of a scene as if it were a whole image."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from utils.core.types import Array, Size, Window
from utils.io.imagery.readers import ImageReader
from utils.transforms.image import get_window_size

if TYPE_CHECKING:
    from utils.io.imagery.georeference import Georeference


class WindowReader(ImageReader):
    """The pixels of `scene` inside `window`, with the whole scene's bands and contrast stretch."""

    def __init__(self, scene: ImageReader, window: Window) -> None:
        super().__init__(scene.name)
        self._scene, self._origin = scene, window[:2]
        self.size = get_window_size(window)
        self.georeference = shift_georeference(scene.georeference, window)
        self.missing_georeference_reason = scene.missing_georeference_reason
        self.reads_windows, self.is_deep = scene.reads_windows, scene.is_deep

    def _to_scene_window(self, window: Window) -> Window:
        (left, top, right, bottom), (x, y) = window, self._origin
        return left + x, top + y, right + x, bottom + y

    def read(self, window: Window, size: Size, always_average: bool = False) -> Array:
        return self._scene.read(self._to_scene_window(window), size, always_average)

    def is_window_absent(self, window: Window) -> bool:
        return self._scene.is_window_absent(self._to_scene_window(window))

    def prepare_conversion(self) -> None:
        self._scene.prepare_conversion()

    def close(self) -> None:
        self._scene.close()


def shift_georeference(georeference: "Georeference | None", window: Window) -> "Georeference | None":
    """Return the georeference of the pixels of `window`, given that of its scene."""
    if georeference is None:
        return None
    affine, (x, y) = georeference.affine, georeference.to_map(np.array(window[:2])).tolist()
    return replace(georeference, affine=type(affine)(affine.a, affine.b, x, affine.d, affine.e, y))
