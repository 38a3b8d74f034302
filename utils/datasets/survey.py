"""Deciding a new model's bands and contrast stretch from its training images."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from utils.core.errors import SkyoloError
from utils.core.types import Array
from utils.io.imagery.bands import BandConfig, BandMismatchError
from utils.io.imagery.contrast import fit_stretch, is_within_scaling
from utils.io.imagery.readers import open_image
from utils.io.imagery.sampling import gather_values

MAX_SAMPLE_IMAGES = 64
TOTAL_CELL_COUNT = 512  # in all images together
MAX_CLIPPED_FRACTION = 0.25  # of the values that an inherited stretch may clip; cloud alone may be a tenth


def survey_band_config(
    images: Sequence[Path], channels: int, bands: Sequence[int] | None, initial: BandConfig | None = None
) -> BandConfig:
    """Choose the input format of a model that will be trained on `images`.

    The bands are `bands` if given; else color, if the images are color or gray; else all of their bands. Data deeper
    than 8 bits also gets a stretch. That is the stretch of `initial`, the format of the weights that training starts
    from, if it has as many channels and the data is in its units; otherwise one is fitted to the data.
    """
    sample_images = images[:: len(images) // MAX_SAMPLE_IMAGES + 1]
    band_config = BandConfig(channels)
    if bands:
        band_config = BandConfig(channels if len(bands) == 1 else len(bands), tuple(bands))
    elif channels == 3:
        band_config = BandConfig(_choose_channel_count(sample_images))
    cells = []
    for path in sample_images:
        # Reading the split reports a bad image, with all other issues.
        with suppress(SkyoloError), closing(open_image(path, band_config)) as reader:
            if reader.is_deep:
                cells += reader.sample_data(TOTAL_CELL_COUNT // max(len(sample_images), 4))
    if not cells:
        return band_config
    if initial and initial.channels == band_config.channels and _suits_data(initial, gather_values(cells)):
        return replace(band_config, scaling=initial.scaling, gamma=initial.gamma)
    stretch = fit_stretch(cells)
    return replace(band_config, scaling=stretch.scaling, gamma=stretch.gamma)


def _suits_data(band_config: BandConfig, values: Array) -> bool:
    """Return whether `band_config` has a stretch in the units of the (n, bands) `values` that clips few of them."""
    if not band_config.scaling or not is_within_scaling(values, band_config.scaling):
        return False
    lows, highs = np.transpose(band_config.scaling)
    return bool(np.mean((values < lows) | (values > highs)) <= MAX_CLIPPED_FRACTION)


def _choose_channel_count(images: Sequence[Path]) -> int:
    """Return the channel count for the first image that can be read and is not blank."""
    for path in images:
        try:
            with closing(open_image(path, BandConfig())) as reader:
                # GDAL tags any four 8-bit bands as RGBA, so if the fourth holds data, the tags say nothing.
                has_data_in_alpha = reader.reads_windows and reader.has_data_in_alpha()
                if has_data_in_alpha is not None:
                    return reader.band_count if has_data_in_alpha else 3
        except BandMismatchError as mismatch:
            return mismatch.band_count
        except SkyoloError:
            continue
    return 3
