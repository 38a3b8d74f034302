"""Where the pixels that `AugmentationParams` refer to are stored on the host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from utils.core.types import Array

MapFunction = Callable[..., Iterable[Any]]
"""The built-in `map`, or a thread pool's."""


class ImageCache(ABC):
    """Images at network scale, by index. A crop of a scene is an image like any other."""

    @abstractmethod
    def read_image(self, index: int) -> Array:
        """Return an image as (height, width, channels) uint8. The caller must not modify it."""

    def take_image(self, index: int) -> Array:
        """Like `read_image`, for a caller that keeps its own copy: the cache may free the image's memory."""
        return self.read_image(index)

    def prefetch_images(self, indices: Sequence[int], map_function: MapFunction) -> "ImageCache":
        """Return a cache that serves `indices` without reading a file."""
        return MemoryImageCache(dict(zip(indices, map_function(self.read_image, indices), strict=True)))


@dataclass(frozen=True, eq=False)
class MemoryImageCache(ImageCache):
    """Arrays in host memory."""

    images: Mapping[int, Array]

    def read_image(self, index: int) -> Array:
        return self.images[index]
