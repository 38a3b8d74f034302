"""Deciding from its values which of an image's pixels hold no data: alpha bands and undeclared fill."""

from collections.abc import Collection, Iterable
from functools import reduce

import numpy as np

from utils.core.types import Array

MIN_OPAQUE_FRACTION = 0.75  # feathered edges make the remainder partly transparent
POSITIVE_FILL_VALUES = (9999, 32767, 65535, 99999, 2**31 - 1, 2**32 - 1)
MIN_HUGE_FILL = 1e30  # the largest float32 and netCDF's default fill are above it
MIN_ZERO_GAP = 0.02  # as fractions of the data's range
MIN_FILL_GAP = 0.5


def is_alpha_mask(alpha: Array) -> bool:
    """Return whether an (n,) sample of a band that is tagged alpha is a mask, and not data such as near infrared.

    A mask has one value, meaning opaque, nearly wherever it is not 0.
    """
    visible = alpha[alpha > 0]
    return not len(visible) or np.mean(visible == visible.max()) >= MIN_OPAQUE_FRACTION


def match_color(values: Array, color: Iterable[float]) -> Array:
    """Return the mask of where (..., bands) `values` equal `color` in every band."""
    return reduce(np.logical_and, (values[..., index] == value for index, value in enumerate(color)))


def match_fill(values: Array, fill_values: Collection[float]) -> Array:
    """Return the mask of where (..., bands) `values` hold one of `fill_values` in every band."""
    matches = (match_color(values, [fill] * values.shape[-1]) for fill in fill_values)
    return reduce(np.logical_or, matches, np.zeros(values.shape[:-1], bool))


def find_fill_values(values: Array) -> tuple[list[float], list[float]]:
    """Find the undeclared fill in an (n, bands) sample of data deeper than 8 bits.

    Returns the values that are certainly fill, because they lie apart from the data, and those that may be. The latter
    include the former, and also 0 and 65535 where they could be shadow and saturation.
    """
    constants = values[(values == values[:, :1]).all(1), 0]
    if not len(constants):
        return [], []
    lowest, highest = constants.min().item(), constants.max().item()
    sentinels: list[float] = [lowest] if lowest < 0 else []
    if highest in POSITIVE_FILL_VALUES or highest > MIN_HUGE_FILL:
        sentinels.append(highest)
    candidates = [*sentinels, 0] if (constants == 0).any() else sentinels
    data = values[~match_fill(values, candidates)] if candidates else values[:0]
    if not len(data) or data.min() == data.max():  # then 0 is the background of a binary image
        return sentinels, sentinels
    low, high = np.percentile(data.astype(np.float64), [0.5, 99.5])

    def is_outlier(fill: float) -> bool:
        if fill == 0:
            return data.max(1).min() > MIN_ZERO_GAP * (high - low)
        return max(low - fill, fill - high) > MIN_FILL_GAP * (high - low)

    return [fill for fill in candidates if is_outlier(fill)], candidates
