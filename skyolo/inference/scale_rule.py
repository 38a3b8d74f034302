"""The rule that picks each input's scale. A detector knows objects only at the sizes that it was trained on."""

from dataclasses import dataclass

from models.checkpoints.info import ModelInfo
from skyolo.options.inference import InferenceOptions
from utils.core.errors import SkyoloError
from utils.core.types import Scale, Size
from utils.io.imagery.readers import ImageReader
from utils.ops.gsd import Gsd, compute_gsd, format_gsd, match_gsd

SCALE_MARGIN = 1.25  # AP50 is flat within this factor of the training scale
MAX_CAMERA_SIZE = 12_000  # pixels on the long side; a 100-megapixel frame has 11,664
MAX_UNTILED_PHOTO_SIZE = 6000  # for weights that record no training scale


@dataclass(frozen=True)
class ScaleChoice:
    """One way to run an input: resized whole, or in tiles. `scale` is network pixels for each source pixel."""

    scale: Scale
    is_tiled: bool
    reason: str


class ScaleRule:
    """Applies the rule for one model and one set of options. `imgsz` is the (width, height) of a resized input."""

    def __init__(self, info: ModelInfo, options: InferenceOptions, imgsz: Size) -> None:
        if options.gsd and not info.gsd:
            raise SkyoloError("--gsd needs weights that were trained on georeferenced rasters. Use --tile-scale.")
        self._info, self._imgsz = info, imgsz
        self._tile_option, self._tile_scale, self._default_gsd = options.tile, options.tile_scale, options.gsd
        training_imgsz = info.training_imgsz or info.imgsz
        self._training_size = training_imgsz, training_imgsz
        # An export of another size stands for the --imgsz that it was made with.
        self._has_explicit_imgsz = bool(options.imgsz) or imgsz != self._training_size

    def list_choices(self, reader: ImageReader) -> list[ScaleChoice]:
        """Return the rule's one choice, or the resized and the tiled one if the scale probe must choose."""
        training_scale = self._info.scale
        if self._tile_option == "off":
            return [self.resize_to_imgsz(reader, "--tile off")]
        if self._tile_scale:
            return [self._tile_at_scale(self._tile_scale, "--tile-scale")]
        if training_scale and self._info.gsd and (gsd := self._find_gsd(reader)):
            scale = match_gsd(gsd, self._info.gsd, training_scale, reader.name)
            reason = f"its GSD of {format_gsd(gsd)} matched to the weights' {self._info.gsd:.3g} m"
            return [ScaleChoice(scale, is_tiled=True, reason=reason)]
        if self._tile_option != "auto":
            return [self._tile_at_scale(training_scale or 1.0, "--tile")]
        if not training_scale:
            limit = 2 * max(self._imgsz) if reader.georeference else MAX_UNTILED_PHOTO_SIZE
            reason = "the weights record no training scale"
            if max(reader.size) > limit:
                return [self._tile_at_scale(1.0, reason)]
            return [self.resize_to_imgsz(reader, reason)]
        return self._list_choices_by_size(reader, training_scale)

    def _list_choices_by_size(self, reader: ImageReader, training_scale: float) -> list[ScaleChoice]:
        min_scale, max_scale = self._info.scale_range or (training_scale, training_scale)
        min_scale, max_scale = (
            min(min_scale, training_scale / SCALE_MARGIN),
            max(max_scale, training_scale * SCALE_MARGIN),
        )
        if self._has_explicit_imgsz and compute_fit_scale(reader.size, self._imgsz) >= min_scale:
            return [self.resize_to_imgsz(reader, "--imgsz")]
        if min_scale <= compute_fit_scale(reader.size, self._training_size) <= max_scale:
            return [
                self.resize_to_imgsz(reader, "--imgsz" if self._has_explicit_imgsz else "within the training scales")
            ]
        if max(reader.size) > MAX_CAMERA_SIZE:
            return [self._tile_at_scale(training_scale, "the training scale, as for any scene of this size")]
        return [
            self.resize_to_imgsz(reader, "more confident than at the training scale"),
            self._tile_at_scale(training_scale, "the training scale; resizing was not more confident"),
        ]

    def resize_to_imgsz(self, reader: ImageReader, reason: str) -> ScaleChoice:
        """Return the choice that fits the whole input into `imgsz`."""
        return _resize_to_fit(reader, self._imgsz, reason)

    def resize_to_training_size(self, reader: ImageReader) -> ScaleChoice:
        """Return the choice that fits the whole input into the training size."""
        return _resize_to_fit(reader, self._training_size, reason="")

    def _tile_at_scale(self, scale: float, reason: str) -> ScaleChoice:
        return ScaleChoice((scale, scale), is_tiled=True, reason=reason)

    def _find_gsd(self, reader: ImageReader) -> Gsd | None:
        if reader.georeference:
            return compute_gsd(reader.georeference, reader.size)
        return (self._default_gsd, self._default_gsd) if self._default_gsd else None


def _resize_to_fit(reader: ImageReader, limit: Size, reason: str) -> ScaleChoice:
    scale = compute_fit_scale(reader.size, limit)
    return ScaleChoice((scale, scale), is_tiled=False, reason=reason)


def compute_fit_scale(size: Size, limit: Size) -> float:
    """Return the largest scale at which an image of `size` fits into `limit`."""
    return min(limit[0] / size[0], limit[1] / size[1])
