"""matches.npz: what `skyolo compare` needs from a scored run, beyond metrics.json."""

import json
import os
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from utils.core.errors import get_first_line
from utils.core.types import Array, Size, Window
from utils.datasets.samples import Sample
from utils.io.files import write_atomically
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import ImageReader
from utils.io.input_errors import InputFileError
from utils.metrics.bootstrap import ImageOutcomes
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import REPORTED_CONFIDENCE, Scores
from utils.structures.box_types import BOX_CLASSES
from utils.structures.instances import Instances
from utils.structures.labels import Labels

RECORD_FILE = "matches.npz"
RECORD_VERSION = 1


class ScoredImage(NamedTuple):
    """One sample of the scored split."""

    name: str
    path: str
    size: Size
    window: Window | None
    file_bytes: int

    def open_image(self, band_config: BandConfig) -> ImageReader:
        """Open it as it was scored. Raise SkyoloError if the file is gone or has changed."""
        if os.path.isfile(self.path) and os.path.getsize(self.path) != self.file_bytes:
            raise InputFileError(Path(self.path), "changed since it was scored.")
        return Sample(Path(self.path), self.size, Labels.create_empty(), window=self.window).open_image(band_config)


@dataclass(frozen=True)
class RunRecord:
    """The outcome of every detection, and the boxes of the labels and of the confident detections."""

    images: list[ScoredImage]
    band_config: BandConfig
    outcomes: ImageOutcomes
    precision_by_recall: Array
    """As in `Scores`."""
    labels: Instances
    """The counted ones, as in `outcomes`."""
    detections: Instances
    """Those over REPORTED_CONFIDENCE, best first."""
    detection_image_indices: Array

    @classmethod
    def from_scores(
        cls,
        scores: Scores,
        data: EvaluationData,
        samples: Sequence[Sample],
        sample_names: Sequence[str],
        band_config: BandConfig,
    ) -> Self:
        is_confident = data.detections.scores > REPORTED_CONFIDENCE
        images = [
            ScoredImage(name, os.path.abspath(sample.path), sample.size, sample.window, os.path.getsize(sample.path))
            for name, sample in zip(sample_names, samples, strict=True)
        ]
        return cls(
            images=images,
            band_config=band_config,
            outcomes=ImageOutcomes.from_ranking(data, scores.ranking),
            precision_by_recall=scores.precision_by_recall,
            labels=data.labels[scores.ranking.is_label_counted].to_instances(),
            detections=data.detections[is_confident],
            detection_image_indices=data.detection_image_indices[is_confident],
        )

    def rank_images(self) -> Array:
        """Return each image's index in order of name."""
        return np.argsort(np.argsort([image.name for image in self.images]))

    def _find_image(self, name: str) -> int:
        return [image.name for image in self.images].index(name)

    def select_labels(self, image_name: str) -> Instances:
        return self.labels[self.outcomes.label_image_indices == self._find_image(image_name)]

    def select_detections(self, image_name: str) -> Instances:
        return self.detections[self.detection_image_indices == self._find_image(image_name)]

    def save(self, path: Path) -> None:
        """Write compressed arrays, with two or three bytes for each detection of low confidence."""
        outcomes, index_type = self.outcomes, np.min_scalar_type(len(self.images))
        header = {"version": RECORD_VERSION, "images": self.images, "band_config": astuple(self.band_config)}
        with write_atomically(path) as temporary_path:
            np.savez_compressed(
                temporary_path,
                header=np.frombuffer(json.dumps(header, default=int).encode(), np.uint8),
                class_starts=outcomes.class_starts,
                image_indices=outcomes.image_indices.astype(index_type),
                true_positive_bits=outcomes.true_positive_bits,
                counted_bits=outcomes.counted_bits,
                label_image_indices=outcomes.label_image_indices.astype(index_type),
                precision_by_recall=self.precision_by_recall.astype(np.float32),
                labels=self.labels.to_rows().astype(np.float32),
                detections=self.detections.to_rows().astype(np.float32),
                detection_image_indices=self.detection_image_indices.astype(index_type),
            )

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read what `save` wrote. A damaged file raises SkyoloError."""
        try:
            with np.load(path, allow_pickle=False) as arrays:
                return cls._from_arrays(path, dict(arrays))
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputFileError(path, f"damaged ({get_first_line(error)}). Score the weights again.") from error

    @classmethod
    def _from_arrays(cls, path: Path, arrays: dict[str, Array]) -> Self:
        header = json.loads(arrays["header"].tobytes())
        if header["version"] != RECORD_VERSION:
            raise InputFileError(path, f"its format has version {header['version']}. Upgrade skyolo.")
        labels, detections = _read_instances(arrays["labels"]), _read_instances(arrays["detections"])
        outcomes = ImageOutcomes(
            class_starts=arrays["class_starts"],
            image_indices=arrays["image_indices"],
            true_positive_bits=arrays["true_positive_bits"],
            counted_bits=arrays["counted_bits"],
            label_class_ids=labels.class_ids,
            label_image_indices=arrays["label_image_indices"],
        )
        return cls(
            images=[ScoredImage(*_to_tuples(values)) for values in header["images"]],
            band_config=BandConfig(*_to_tuples(header["band_config"])),
            outcomes=outcomes,
            precision_by_recall=arrays["precision_by_recall"],
            labels=labels,
            detections=detections,
            detection_image_indices=arrays["detection_image_indices"],
        )


def _read_instances(rows: Array) -> Instances:
    """Read `Instances.to_rows` of either box type."""
    classes_by_width = {box_class.column_count + 2: box_class for box_class in BOX_CLASSES.values()}
    return Instances.from_rows(rows, classes_by_width[rows.shape[1]])


def _to_tuples(value: Any) -> Any:
    """Undo JSON's conversion of tuples to lists."""
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value
