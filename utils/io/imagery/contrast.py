"""The contrast stretch, which maps data deeper than 8 bits to 0-255."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import cv2
import numpy as np

from utils.core.console import log
from utils.core.types import Array
from utils.io.imagery.bands import BandConfig, Scaling
from utils.io.imagery.sampling import SampleCell, gather_values

# These were chosen by AP on 16-bit versions of aerial images. The bulk is the pixels between the outer
# BULK_PERCENTILES, which a tenth of cloud does not reach. A spread is the range from DARK_PERCENTILE to the bulk's top.
BULK_PERCENTILES = (15, 50, 85)
DARK_PERCENTILE = 0.5
BLACK_PERCENTILE = 0.002
MEDIAN_LEVEL, WATER_MEDIAN_LEVEL = 0.36, 0.22  # the median of a photo of land, and of open water, in 0-1
MIN_GAMMA = 0.45
GLINT_SPREADS = 4.5
CLOUD_SPREADS = 2.5
CLOUD_EDGE_SPREADS = 1.5
MIN_CLOUD_SIZE = 24  # in pixels
MIN_CLOUD_FRACTION = 0.003
MIN_CLOUD_BRIGHTNESS = 0.7  # as a fraction of the brightest object's
SHIP_TO_WATER_RATIO = 10
MAX_CLOUD_TO_WHITE_RATIO = 8
WATER_MARGINS = (0.08, 0.4)  # added below black and above white, as fractions of the range
# Each pair is a ramp: up to the first value the measure indicates water, and from the second it does not.
WATER_CONTRASTS = (0.3, 0.45)  # the bulk's range / the median
CALM_CONTRASTS = (0.03, 0.06)
WATER_EDGE_RATIOS = (3.0, 3.6)  # the 90th percentile / the median of the steps between pixels; 2.4 for noise
WATER_BULK_FRACTIONS = (0.08, 0.16)  # the bulk's range / the whole range

GAMMA_STEPS = 65535
MAX_DARK_FRACTION, MIN_WATER_FRACTION = 1 / 12, 1 / 100  # of a stored scaling's high


@dataclass(frozen=True)
class Stretch:
    """level = 255 * ((value - low) / (high - low)) ** gamma, clipped to 0-255."""

    scaling: Scaling
    """Each band's low and high."""
    gamma: float = 1.0

    def convert_values(self, values: Array) -> Array:
        """Convert (height, width, bands) `values` to uint8."""
        pixels = np.empty(values.shape, np.uint8)
        for index, (low, high) in enumerate(self.scaling):
            band = values[..., index]
            if band.dtype in (np.uint16, np.int16):
                pixels[..., index] = _build_lookup_table(low, high, self.gamma, band.dtype).take(band.view(np.uint16))
            else:
                pixels[..., index] = _compute_levels(band, low, high, self.gamma)
        return pixels


def _compute_levels(values: Array, low: float, high: float, gamma: float) -> Array:
    low, high = np.array([low, high], np.result_type(values.dtype, np.float32))
    with np.errstate(over="ignore", invalid="ignore"):  # nodata is often the type's extreme, or NaN
        if gamma == 1:
            return ((values - low) * (255 / (high - low)) + 0.5).clip(0, 255).astype(np.uint8)
        steps = ((values - low) * (GAMMA_STEPS / (high - low))).clip(0, GAMMA_STEPS).astype(np.uint16)
    return _build_gamma_table(gamma).take(steps)


@lru_cache(maxsize=8)
def _build_gamma_table(gamma: float) -> Array:
    """Return the level of each step, because a lookup is several times faster than a power."""
    return (255 * np.linspace(0, 1, GAMMA_STEPS + 1) ** gamma).round().astype(np.uint8)


@lru_cache(maxsize=64)
def _build_lookup_table(low: float, high: float, gamma: float, dtype: np.dtype) -> Array:
    """Return the level of each 16-bit pattern."""
    return _compute_levels(np.arange(1 << 16, dtype=np.uint16).view(dtype), low, high, gamma)


def fit_stretch(cells: Sequence[SampleCell], gamma: float | None = None) -> Stretch:
    """Return the stretch that gives the sampled ground the levels of a photo. It uses `gamma` if that is given."""
    values, min_range = _select_ground_values(cells)
    percentiles = [BLACK_PERCENTILE, *BULK_PERCENTILES, 100]
    black, bulk_low, median, bulk_high, white = np.percentile(values.astype(np.float64), percentiles, axis=0)
    ranges = np.maximum(white - black, min_range)
    ranges[ranges == 0] = 1  # a constant band

    # On open water nearly all pixels are alike and near black, where the gamma would amplify their noise.
    water_weight = np.interp((bulk_high - bulk_low).sum() / ranges.sum(), WATER_BULK_FRACTIONS, (1, 0))
    lows = black - water_weight * WATER_MARGINS[0] * ranges
    highs = black + (1 + water_weight * WATER_MARGINS[1]) * ranges

    # Sensors count light linearly, which leaves most of a scene darker than in a photo.
    if gamma is None:
        target_level = MEDIAN_LEVEL + water_weight * (WATER_MEDIAN_LEVEL - MEDIAN_LEVEL)
        median_level = np.clip(np.mean((median - lows) / (highs - lows)), 1e-6, target_level)
        gamma = max(float(np.log(target_level) / np.log(median_level)), MIN_GAMMA)
    return Stretch(tuple(zip(lows.tolist(), highs.tolist(), strict=True)), gamma)


def _select_ground_values(cells: Sequence[SampleCell]) -> tuple[Array, float]:
    """Return the valid pixels without cloud, snow and glint, as (n, bands); and the minimum range of a stretch."""
    values = gather_values(cells)
    brightness = values.mean(1, np.float64)
    dark, bulk_low, median, bulk_high = np.percentile(brightness, [DARK_PERCENTILE, *BULK_PERCENTILES])
    spread = bulk_high - dark
    if spread == 0:  # a flat background has no scale that outliers could be measured by
        return values, 0

    # Ships are many spreads brighter than water, so there the limit follows the median.
    brightness_maps = [_compute_brightness_map(cell) for cell in cells]
    contrast = (bulk_high - bulk_low) / median if median > 0 else np.inf
    ship_range = SHIP_TO_WATER_RATIO * median * _estimate_water_weight(brightness_maps, contrast, bulk_high)
    is_outlier = brightness > dark + GLINT_SPREADS * spread
    is_ground = brightness <= dark + max(GLINT_SPREADS * spread, ship_range)

    # If the values have a large offset, that limit also admits glint and hot pixels. Unlike ships, those are specks.
    if (is_outlier & is_ground).any():
        is_speck = is_outlier & (_gather_neighbor_brightness(cells) <= dark + GLINT_SPREADS * spread)
        # Specks that touch each other look like objects, but then most of the brightest pixels are still specks.
        is_brightest = is_outlier & is_ground & (brightness > (dark + brightness[is_ground].max()) / 2)
        if is_speck[is_brightest].mean() > 0.5:
            is_ground &= ~is_brightest
        is_ground &= ~is_speck

    # Wide bright areas are cloud, snow or, beside water, a coast. Their edges blend into the ground.
    threshold, min_range = dark + CLOUD_SPREADS * spread, 0.0
    areas, surroundings = np.concatenate(
        [_measure_areas(*pair) for pair in zip(brightness_maps, cells, strict=True)], 1
    )
    if np.mean(areas > threshold) > MIN_CLOUD_FRACTION:
        cloud_range = areas.max() - dark
        if cloud_range > MIN_CLOUD_BRIGHTNESS * (brightness[is_ground].max() - dark):
            is_ground &= brightness <= max(threshold, dark + ship_range)  # small bright spots are then cloud too
        # Those edges take every value up to the threshold, and would otherwise set white to it.
        is_ground &= (surroundings <= dark + CLOUD_EDGE_SPREADS * spread) | (brightness <= bulk_high)
        min_range = min(ship_range, cloud_range / MAX_CLOUD_TO_WHITE_RATIO)

    # Dead pixels are far darker than any shadow, and so are those that resampling blends with fill, in any band.
    shadow_range = min(ship_range, brightness[is_ground].max() - dark)
    is_ground &= brightness >= dark - max(spread, shadow_range)
    is_ground &= values.min(1) >= min(dark - GLINT_SPREADS * spread, -abs(bulk_high))
    return values[is_ground] if is_ground.any() else values, min_range


def _gather_neighbor_brightness(cells: Sequence[SampleCell]) -> Array:
    """Return (n,), for each valid pixel: the brightness of its brightest neighbors."""
    maxima = [(cell.values if cell.neighbor_maxima is None else cell.neighbor_maxima)[cell.is_valid] for cell in cells]
    return np.concatenate(maxima).mean(1, np.float64)


def _compute_brightness_map(cell: SampleCell) -> Array:
    """Return (height, width): the mean of the bands; minus infinity where there is no data."""
    brightness = np.full(cell.is_valid.shape, -np.inf)
    brightness[cell.is_valid] = cell.values[cell.is_valid].mean(1, np.float64)
    return brightness


def _estimate_water_weight(brightness_maps: Sequence[Array], contrast: float, bulk_high: float) -> float:
    """Return a weight from 0 for land to 1 for open water, which has low contrast and no edges.

    Land has low contrast too if the values have a large offset, but its edges make some steps between neighboring
    pixels much larger than the median step.
    """
    bulk_maps = [
        np.where(np.isfinite(brightness) & (brightness <= bulk_high), brightness, np.nan)
        for brightness in brightness_maps
    ]
    steps = np.abs(np.concatenate([np.diff(brightness).ravel() for brightness in bulk_maps]))
    steps = steps[steps > 0]  # also drops NaN
    edge_ratio = np.divide(*np.percentile(steps, [90, 50])) if len(steps) else 1
    has_no_edges = max(np.interp(edge_ratio, WATER_EDGE_RATIOS, (1, 0)), np.interp(contrast, CALM_CONTRASTS, (1, 0)))
    return float(has_no_edges * np.interp(contrast, WATER_CONTRASTS, (1, 0)))


def _measure_areas(brightness: Array, cell: SampleCell) -> Array:
    """Return (2, n): each valid pixel's brightness without objects under MIN_CLOUD_SIZE, and the nearby maximum."""
    size = MIN_CLOUD_SIZE // cell.step | 1
    areas = cv2.morphologyEx(brightness, cv2.MORPH_OPEN, np.ones((size, size), np.uint8))
    surroundings = cv2.dilate(areas, np.ones((3 * size, 3 * size), np.uint8))
    return np.stack([areas[cell.is_valid], surroundings[cell.is_valid]])


def choose_stretch(cells: Sequence[SampleCell], band_config: BandConfig, name: object) -> Stretch:
    """Return the stretch that the model stores, if it suits the units of the sampled image; else the image's own."""
    if not cells:
        return Stretch(band_config.scaling or ((0.0, 1.0),) * band_config.channels)
    if band_config.scaling is None:
        return fit_stretch(cells)
    if is_within_scaling(gather_values(cells), band_config.scaling):
        return Stretch(band_config.scaling, band_config.gamma)
    stretch = fit_stretch(cells, band_config.gamma)
    _warn_once(
        f"{name}: the model was trained on values of {_format_range(band_config.scaling)}, but this image's are "
        f"{_format_range(stretch.scaling)}. It is stretched by its own values."
    )
    return stretch


def is_within_scaling(values: Array, scaling: Scaling) -> bool:
    """Return whether (n, bands) `values` can be in the units of `scaling`; if not, it would make the image blank."""
    low, high = np.mean(scaling, 0)
    darkest, shadow, median, highlight, brightest = np.percentile(values.mean(1, np.float64), [0.5, 5, 50, 99.5, 100])
    if shadow > high or brightest < low - (high - low) / 4:
        return False
    # Open water is as dark as an image in smaller units, but it is flat, and near the darkest training values.
    is_dark = brightest < high * MAX_DARK_FRACTION
    is_water = highlight - darkest < median / 2 and median > max(low / 2, high * MIN_WATER_FRACTION)
    return not is_dark or is_water


def _format_range(scaling: Scaling) -> str:
    return f"{np.min(scaling):.4g} to {np.max(scaling):.4g}"


@cache
def _warn_once(message: str) -> None:
    """Training opens each image in every epoch."""
    log.warning(message)
