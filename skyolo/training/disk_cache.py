"""Decoded training images as .npy files in the cache directory."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from tokenize import TokenError

import numpy as np

from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.core.types import Array, Size
from utils.datasets.split import Sample
from utils.io.files import compute_digest, get_cache_directory, write_atomically
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.sources import get_source_signature


class DiskCache:
    """One file for each of `samples` at its size in `sizes`, named by a digest of all that determines its pixels."""

    def __init__(self, samples: Sequence[Sample], sizes: Sequence[Size], band_config: BandConfig) -> None:
        self._samples, self._sizes, self._band_config = samples, sizes, band_config
        self._keys: dict[int, str] = {}

    def __contains__(self, index: int) -> bool:
        return os.path.isfile(self._get_path(index))

    def read_image(self, index: int) -> Array | None:
        """Return (height, width, channels) uint8 pixels; None if the file is absent or corrupt."""
        try:
            with self._get_path(index).open("rb") as file:
                pixels = np.lib.format.read_array(file, allow_pickle=False)
        except (OSError, ValueError, SyntaxError, TokenError):  # NumPy tokenizes and parses the header
            return None
        width, height = self._sizes[index]
        is_valid = pixels.shape == (height, width, self._band_config.channels) and pixels.dtype == np.uint8
        return pixels if is_valid else None

    def write_image(self, index: int, pixels: Array) -> None:
        with write_atomically(self._get_path(index)) as file:
            np.save(file, pixels, allow_pickle=False)

    def check_free_space(self, byte_count: int) -> None:
        """Raise a SkyoloError unless `byte_count` bytes can be written."""
        directory = get_cache_directory() / "images"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
        except OSError as error:
            raise SkyoloError(
                f"Cannot write the image cache to {directory}: {error.strerror}. "
                "Set SKYOLO_CACHE to a writable directory, or use --cache ram."
            ) from error
        free_byte_count = shutil.disk_usage(directory).free
        if byte_count > free_byte_count:
            raise SkyoloError(
                f"The image cache needs {byte_count / 1e9:.1f} GB, but {directory} has {free_byte_count / 1e9:.1f} GB "
                "free. Set SKYOLO_CACHE to a directory on a larger disk."
            )
        log.info(f"Caching {byte_count / 1e9:.2f} GB of decoded images in {directory}, which is safe to delete later.")

    @cached_property
    def _source_signatures(self) -> dict[Path, str]:
        """Computed once for each file, since the crops of a scene share one."""
        return {path: get_source_signature(path) for path in {sample.path for sample in self._samples}}

    def _get_path(self, index: int) -> Path:
        if index not in self._keys:
            sample = self._samples[index]
            source = str(sample.path), self._source_signatures[sample.path], sample.window
            mask = filter(None, [sample.mask_digest])  # an unmasked image keeps the key that version 1 gave it
            self._keys[index] = compute_digest(*source, self._sizes[index], self._band_config, *mask)
        key = self._keys[index]
        return get_cache_directory() / "images" / key[:2] / f"{key}.npy"
