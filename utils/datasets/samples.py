"""A dataset's images and crops with their labels, and a split of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from utils.core.console import log
from utils.core.errors import SkyoloError, format_list
from utils.core.types import Array, Size, Window
from utils.datasets.areas import LabeledArea
from utils.datasets.labels import LabelIssue
from utils.datasets.window_reader import WindowReader, shift_georeference
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import ImageReader, open_image
from utils.structures.instances import Instances
from utils.structures.labels import Labels
from utils.transforms.image import PAD_VALUE

if TYPE_CHECKING:
    from utils.io.imagery.georeference import Georeference


@dataclass(frozen=True)
class Sample:
    """One image or crop: its upright width and height, and its labels in those pixels."""

    path: Path
    size: Size
    labels: Labels
    image_id: int | str = ""
    window: Window | None = None
    """Set for a training crop or a validation block of a scene; `size` and `labels` are then the window's."""
    georeference: "Georeference | None" = None
    """Of the whole file, also for a window."""
    labeled_class_ids: tuple[int, ...] | None = None
    """The classes that its dataset labels; None for all. Objects of other classes may be present without a label."""
    labeled_area: LabeledArea | None = None
    """In the same pixels as `labels`; None for all of the sample."""
    point_radii: tuple[float, float] | None = None
    """How far a detection's center may be from a point label, in pixels along x and y: half of `point_box_size`."""
    dataset_index: int = 0
    """Which of `Dataset.parts` it is from."""
    is_held_out: bool = False
    """Whether it is ground of a spatial val split, which no training sample shows, though they may have its `path`."""

    @property
    def local_georeference(self) -> "Georeference | None":
        """The georeference of the pixels that `labels` are in."""
        return shift_georeference(self.georeference, self.window) if self.window else self.georeference

    @property
    def mask_digest(self) -> str | None:
        """Identifies the pixels that `mask_pixels` fills; None if it fills none."""
        return self.labeled_area.compute_digest(self.size) if self.labeled_area else None

    def open_image(self, band_config: BandConfig) -> ImageReader:
        """Open the sample as an image of `size`, with `local_georeference`. Nothing is masked."""
        reader = open_image(self.path, band_config)
        return WindowReader(reader, self.window) if self.window else reader

    def mask_pixels(self, pixels: Array) -> Array:
        """Return the sample's (height, width, channels) `pixels`, at any scale, with padding outside `labeled_area`."""
        if self.labeled_area is None:
            return pixels
        masked = pixels.copy()
        masked[self.labeled_area.compute_excluded_mask(self.size, (pixels.shape[1], pixels.shape[0]))] = PAD_VALUE
        return masked

    def select_scored(self, detections: Instances) -> Instances:
        """Return the `detections` that the labels can judge: those of a labeled class, inside the labeled area."""
        if self.labeled_class_ids is not None:
            detections = detections[np.isin(detections.class_ids, self.labeled_class_ids)]
        if self.labeled_area is not None:
            detections = detections[self.labeled_area.contains_boxes(detections.boxes)]
        return detections


@dataclass(frozen=True)
class SplitRecord:
    """What a run saves of one dataset's split. An area is a shapely geometry in pixels, with their georeference."""

    labeled_areas: Sequence[tuple[Any, "Georeference"]] = ()
    label_key: str = ""
    """The `Dataset.label_key` of the labels that `labeled_areas` belong to."""
    val_blocks: Sequence[tuple[Any, "Georeference"]] = ()
    val_images: Sequence[Path] = ()
    val_fraction: float = 0


@dataclass(frozen=True)
class Split:
    """The readable images of train, val or test, and the issues that reading them found."""

    name: str
    samples: list[Sample] = field(default_factory=list)
    issues: list[LabelIssue] = field(default_factory=list)
    category_ids: list[int] = field(default_factory=list)
    background_count: int = 0
    """Images with no label file that are samples with no object."""
    skipped_count: int = 0
    """Images with no label file that are excluded from `samples`."""
    is_labeled: bool = True
    source_files: list[Path] = field(default_factory=list)
    """Every image, label file, list file and class list that was read."""
    is_training_data: bool = False
    """Its images are those of the train split, so its scores do not measure generalization."""
    records: list[SplitRecord] = field(default_factory=list)

    def format_summary(self) -> str:
        """Return one line with the counts of images, objects and warnings."""
        object_count = sum(len(sample.labels) for sample in self.samples)
        unit = "blocks" if self.samples and all(sample.is_held_out for sample in self.samples) else "images"
        counts = [f"{len(self.samples):,} {unit}", f"{object_count:,} objects" if self.is_labeled else "no labels"]
        if self.background_count:
            counts.append(f"{self.background_count:,} without a label file, taken as background")
        if self.skipped_count:
            counts.append(f"{self.skipped_count:,} unlabeled and skipped")
        warning_counts = Counter(issue.message.rstrip(".") for issue in self.issues if not issue.is_fatal)
        warnings = [f"{message} ({count:,}x)" for message, count in warning_counts.items()]
        return "; ".join([f"{self.name}: {', '.join(counts)}", *warnings])

    def require_usable(self) -> "Split":
        """Log the summary and return this split. Raises SkyoloError if it has a fatal issue or no image."""
        if errors := [issue for issue in self.issues if issue.is_fatal]:
            hint = "\nskyolo check lists every problem." if len(errors) > 1 else ""
            raise SkyoloError(format_list(errors, 5, "\n") + hint)
        if not self.samples:
            raise SkyoloError(f"The {self.name} split holds no usable image. val.py --task chooses another split.")
        log.info(self.format_summary())
        return self

    def as_training_data(self) -> "Split":
        """Return a copy whose name states that its images are training images."""
        if self.is_training_data:
            return self
        return replace(self, name=f"{self.name} (training images)", is_training_data=True)
