"""What `Detector` returns for each image."""

import io
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from utils.core.choices import BoxType
from utils.core.errors import SkyoloError, format_list, import_optional
from utils.core.types import Array, Size
from utils.io.imagery.readers import ImageReader
from utils.structures.instances import Instances
from utils.visualization.drawing import Visualizer, save_image

if TYPE_CHECKING:
    import supervision

MAX_PREVIEW_LENGTH = 1280  # pixels


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The objects in one image or video frame, best first."""

    path: Path | None
    """None for an image that was given in memory."""
    size: Size
    """Width and height."""
    instances: Instances
    """In the image's pixels."""
    class_names: tuple[str, ...]
    reader: ImageReader
    box_type: BoxType = field(default="horizontal", kw_only=True)
    frame_index: int | None = field(default=None, kw_only=True)
    """The frame's index in its video, from 0; None for an image."""
    track_ids: Array | None = field(default=None, kw_only=True)
    """(n,) ids from 1, or -1 for a detection in no confirmed track; None without `track=True`."""

    def __len__(self) -> int:
        return len(self.instances)

    def __repr__(self) -> str:
        frame = "" if self.frame_index is None else f", frame {self.frame_index}"
        counts = format_list(f"{count} {name}" for name, count in Counter(self.names).most_common())
        return f"<Result of {self.reader.name}{frame}, {self.size[0]} x {self.size[1]}: {counts or 'no objects'}>"

    @property
    def detections(self) -> Array:
        """(n, 6) rows of `boxes`, `scores` and `classes`."""
        return np.column_stack([self.boxes, self.scores, self.classes])

    @property
    def boxes(self) -> Array:
        """(n, 4): x0, y0, x1, y1 in the image's pixels. For an oriented model, the horizontal box around `corners`."""
        return self.instances.boxes.bounding_boxes.array

    @property
    def corners(self) -> Array:
        """(n, 4, 2): x and y of each box's corners in the image's pixels, counterclockwise on screen."""
        return self.instances.boxes.corners

    @property
    def scores(self) -> Array:
        """(n,) confidences in 0-1."""
        return self.instances.scores

    @property
    def classes(self) -> Array:
        """(n,) class ids."""
        return self.instances.class_ids

    @property
    def names(self) -> list[str]:
        """Each object's class name."""
        return [self.class_names[class_id] for class_id in self.classes]

    def to_dict(self) -> dict[str, Any]:
        """Return the result as values that `json.dumps` accepts. docs/api.md lists the keys."""
        columns = {
            "class": self.classes.tolist(),
            "name": self.names,
            "confidence": self.scores.tolist(),
            "box": self.boxes.tolist(),
        }
        if self.box_type == "oriented":
            columns["corners"] = self.corners.tolist()
        if self.track_ids is not None:
            columns["track_id"] = self.track_ids.tolist()
        if self.reader.georeference and len(self):
            centers = self.reader.georeference.to_longitude_latitude(self.instances.boxes.centers)
            columns["longitude"], columns["latitude"] = centers.T.tolist()
        return {
            "path": None if self.path is None else str(self.path),
            "frame_index": self.frame_index,
            "width": self.size[0],
            "height": self.size[1],
            "objects": [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)],
        }

    def to_supervision(self) -> "supervision.Detections":
        """Return a copy as supervision's `Detections`, with the class names and any oriented corners in its `data`."""
        data = {"class_name": np.array(self.names, str)}
        if self.box_type == "oriented":
            data["xyxyxyxy"] = self.corners
        return import_optional("supervision", "supervision").Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.classes.copy(),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data=data,
        )

    def draw_image(self, length: int | None = None) -> Array:
        """Return the image with its boxes, as (height, width, 3) RGB with a long side of `length` pixels.

        By default the image keeps its size, unless it is a very large scene.
        """
        try:
            return Visualizer(self.class_names).draw_instances(self.reader, self.instances, length, self.track_ids)
        finally:
            self.reader.close()

    def _repr_jpeg_(self) -> bytes:
        """The preview that Jupyter shows."""
        content = io.BytesIO()
        Image.fromarray(self.draw_image(min(max(self.size), MAX_PREVIEW_LENGTH))).save(content, "JPEG", quality=90)
        return content.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the drawing, or GeoJSON if `path` ends in .geojson."""
        target = Path(path)
        if self.path and target.exists() and target.samefile(self.path):
            raise SkyoloError(f"{path} is the input itself. Choose another name.")
        if target.suffix.lower() != ".geojson":
            save_image(target, self.draw_image())
        elif self.reader.georeference:
            from utils.io.map_files import save_geojson

            save_geojson(target, self.instances, self.reader.georeference, self.class_names)
        else:
            raise SkyoloError(f"{self.reader.name} has no georeference, so its boxes have no map coordinates.")
