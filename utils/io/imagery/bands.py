"""Which bands a model sees, and how their values become 0-255."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from utils.core.errors import SkyoloError
from utils.io.input_errors import InputFileError

Scaling = tuple[tuple[float, float], ...]
# Color tags, by GDAL's names.
RGB: tuple[str, ...] = ("red", "green", "blue")
GRAY: tuple[str, ...] = ("gray",)
ALPHA, UNDEFINED = "alpha", "undefined"


class BandMismatchError(InputFileError):
    """The image's bands do not fit the model's channels. `band_count` is its band count, if that is the cause."""

    def __init__(self, file: object, reason: str, band_count: int = 0) -> None:
        super().__init__(file, reason)
        self.band_count = band_count


@dataclass(frozen=True)
class BandConfig:
    """A model's input format: its channel count, the image bands that fill them, and their stretch."""

    channels: int = 3
    bands: tuple[int, ...] | None = None
    """One-based; None chooses by the file's color tags."""
    scaling: Scaling | None = None
    """For data deeper than 8 bits; None derives one from each scene."""
    gamma: float = 1.0
    """The exponent that follows `scaling`."""

    def with_bands(self, bands: tuple[int, ...] | None) -> "BandConfig":
        """Return a copy that uses the one-based `bands` of --bands, if there are any."""
        if bands and len(bands) != self.channels and (len(bands), self.channels) != (1, 3):
            raise SkyoloError(f"--bands names {len(bands)} band(s), but the model has {self.channels} channel(s).")
        return replace(self, bands=bands or self.bands)

    def choose_bands(self, tags: Sequence[str], name: object) -> tuple[int, ...]:
        """Return the one-based band for each channel, given each band's color tag. `name` is for errors."""
        data_bands = tuple(band for band, tag in enumerate(tags, 1) if tag != ALPHA)
        if self.bands:
            if missing_bands := [band for band in self.bands if band not in data_bands]:
                raise BandMismatchError(
                    name,
                    f"band {missing_bands[0]} is requested (by --bands or the weights), but its image bands are "
                    f"{' '.join(map(str, data_bands))}. Choose {self.channels} of them with --bands.",
                )
            selected_bands = self.bands
        elif self.channels == 3 and all(color in tags for color in RGB):
            selected_bands = tuple(tags.index(color) + 1 for color in RGB)
        else:
            selected_bands = data_bands
        if len(selected_bands) == 1 and self.channels == 3:
            return (selected_bands[0],) * 3
        if len(selected_bands) != self.channels:
            example_bands = itertools.islice(itertools.cycle(data_bands), self.channels)
            example = " ".join(map(str, example_bands)) or "1"
            order = ", in the order red, green, blue for a color model" if self.channels == 3 else ""
            raise BandMismatchError(
                name,
                f"{len(selected_bands)} band(s) for a model with {self.channels} channel(s). "
                f"Choose them with --bands, such as --bands {example}{order}.",
                len(selected_bands),
            )
        return selected_bands
