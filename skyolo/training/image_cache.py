"""Training images at network scale, decoded once where memory or disk allows."""

import itertools
import math
import threading
from collections.abc import Sequence
from contextlib import closing, suppress

import numpy as np

from skyolo.training.disk_cache import DiskCache
from utils.core.console import create_progress_bar
from utils.core.errors import SkyoloError
from utils.core.runtime import prefetch_map
from utils.core.types import Array, Size
from utils.datasets.split import Sample
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import ImageReader, open_image
from utils.structures.labels import Labels
from utils.transforms.image_cache import ImageCache

DEFAULT_RAM_BYTES = 1_500_000_000
CROPS_PER_TASK = 64  # of one raster, which each thread opens for itself
MIN_LABEL_LENGTH = 1.0  # network pixels


def is_resolvable(label_sizes: Array) -> Array:
    """Return the (n,) mask of the (n, 2) sizes, in network pixels, that are at least a pixel long, however thin."""
    return label_sizes.max(1) >= MIN_LABEL_LENGTH - 1e-6


class TrainingImages(ImageCache):
    """The pixels and labels of `samples` at network scale: an `ImageCache` in memory or on disk, filled from the files.

    Args:
        samples: Whole images, or crops of scenes.
        scales: (n, 2) network pixels for each source pixel, along x and y.
        cache: `ram` keeps every image in memory, `disk` in the cache directory; None keeps the first 1.5 GB in memory.
        gsd: The meters for each network pixel that `scales` give, if the samples are georeferenced.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        scales: Array,
        band_config: BandConfig,
        cache: str | None,
        gsd: float | None = None,
    ) -> None:
        self.samples, self.scales, self.band_config, self.gsd = samples, scales, band_config, gsd
        source_sizes = np.reshape([sample.size for sample in samples], (-1, 2))
        network_sizes = (source_sizes * scales).round().clip(min=1).astype(int)
        self.sizes: list[Size] = [(width, height) for width, height in network_sizes.tolist()]
        self._resize_factors = network_sizes / source_sizes
        self._free_ram_bytes = {"ram": math.inf, "disk": 0, None: DEFAULT_RAM_BYTES}[cache]
        self._scaled_labels: dict[int, Labels] = {}
        self._ram_images: dict[int, Array] = {}
        self._ram_lock = threading.Lock()
        self._disk_cache = DiskCache(samples, self.sizes, band_config)
        self._uses_disk = cache == "disk"

    def __len__(self) -> int:
        return len(self.samples)

    def get_resize_factors(self, index: int) -> Array:
        """Return the x and y factors from a sample's source pixels to its size in `sizes`: `scales`, after rounding."""
        return self._resize_factors[index]

    def get_labels(self, index: int) -> Labels:
        """Return the labels of a sample that training uses, in network pixels."""
        if index not in self._scaled_labels:
            labels = self.samples[index].labels
            is_used = is_resolvable(labels.boxes.sizes * self.scales[index])
            used_labels = labels if is_used.all() else labels[is_used]
            self._scaled_labels[index] = used_labels.scale(self.get_resize_factors(index))
        return self._scaled_labels[index]

    def read_image(self, index: int) -> Array:
        if index in self._ram_images:
            return self._ram_images[index]
        if self._uses_disk and (cached_pixels := self._disk_cache.read_image(index)) is not None:
            return cached_pixels
        with closing(open_image(self.samples[index].path, self.band_config)) as reader:
            pixels = self._decode_sample(reader, index)
        if self._uses_disk:
            with suppress(SkyoloError):  # a cache that cannot be repaired only costs time
                self._disk_cache.write_image(index, pixels)
        self._store_in_ram(index, pixels)
        return pixels

    def take_image(self, index: int) -> Array:
        pixels = self.read_image(index)
        with self._ram_lock:
            if self._ram_images.pop(index, None) is not None:
                self._free_ram_bytes += pixels.nbytes
        return pixels

    def fill_cache(self, thread_count: int) -> None:
        """Decode all crops, or with `cache="disk"` all samples. A file that is decoded whole is decoded once.

        Crops that do not fit in memory go to disk, because each would otherwise decode its whole scene again.
        """
        indices = [index for index, sample in enumerate(self.samples) if self._uses_disk or sample.window]
        indices = [index for index in indices if index not in self._ram_images]
        if self._count_bytes(indices) > self._free_ram_bytes:
            self._uses_disk = True
            indices = [index for index in indices if index not in self._disk_cache]
            if indices:
                self._disk_cache.check_free_space(self._count_bytes(indices))
        indices_by_file = (list(group) for _, group in itertools.groupby(indices, lambda i: self.samples[i].path))
        tasks = [task for file_indices in indices_by_file for task in self._split_file(file_indices)]
        finished_tasks = prefetch_map(self._cache_samples, tasks, thread_count)
        for _ in create_progress_bar(finished_tasks, total=len(tasks), desc="Caching"):
            pass

    def _split_file(self, indices: list[int]) -> list[list[int]]:
        """Divide the samples of one file among threads, if its windows can be read without decoding all of it."""
        if len(indices) > CROPS_PER_TASK:
            with closing(open_image(self.samples[indices[0]].path, self.band_config)) as reader:
                if reader.reads_windows:
                    return [indices[start : start + CROPS_PER_TASK] for start in range(0, len(indices), CROPS_PER_TASK)]
        return [indices]

    def _count_bytes(self, indices: Sequence[int]) -> int:
        return sum(math.prod(self.sizes[index]) for index in indices) * self.band_config.channels

    def _cache_samples(self, indices: list[int]) -> None:
        """Decode and store samples that share one file."""
        store_image = self._disk_cache.write_image if self._uses_disk else self._store_in_ram
        with closing(open_image(self.samples[indices[0]].path, self.band_config)) as reader:
            for index in indices:
                store_image(index, self._decode_sample(reader, index))

    def _decode_sample(self, reader: ImageReader, index: int) -> Array:
        sample = self.samples[index]
        pixels = reader.read(sample.window or reader.full_window, self.sizes[index])
        return np.ascontiguousarray(sample.mask_pixels(pixels))

    def _store_in_ram(self, index: int, pixels: Array) -> None:
        with self._ram_lock:
            if pixels.nbytes <= self._free_ram_bytes and index not in self._ram_images:
                is_view = pixels.base is not None  # it would keep its whole scene in memory
                self._ram_images[index] = pixels.copy() if is_view else pixels
                self._free_ram_bytes -= pixels.nbytes
