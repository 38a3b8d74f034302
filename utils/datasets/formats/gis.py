"""Polygons and points in vector files, in any CRS, over georeferenced rasters."""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from utils.core.errors import format_list, import_optional
from utils.core.types import Array, Window
from utils.datasets.areas import POLYGON_TYPE_ID, list_polygons
from utils.datasets.classes import IGNORED_CLASS_ID, ClassLookup
from utils.datasets.config import SPLITS, DatasetConfig
from utils.datasets.formats.base import LabelFormat, register_format
from utils.datasets.formats.parsing import (
    compute_bounding_box,
    compute_outline,
)
from utils.datasets.formats.vector_files import VectorLayer
from utils.datasets.formats.vector_sources import list_sidecar_files
from utils.datasets.labels import Annotation, LabelIssue
from utils.io.imagery.readers import ImageReader
from utils.io.input_errors import InputFileError
from utils.ops.gsd import compute_gsd
from utils.structures.boxes import Boxes
from utils.structures.rotated_boxes import RotatedBoxes

CLASS_FIELDS = ("class_name", "label", "category", "class", "name")
NO_CLASS_FIELD = ""
"""The `class_field` of labels that have one class, whatever their attributes."""
MAX_PART_GAP = 2  # pixels; parts of a MultiPolygon that are this close are one object
INTEGER_PATTERN = re.compile(r"-?\d{1,18}", re.ASCII)


@register_format("gis")
class GisFormat(LabelFormat):
    """`format: gis`. Reprojects each polygon to the raster's pixels, and clips it to the raster."""

    suffixes = (".geojson", ".gpkg", ".shp")
    unlabeled_policy = "skip"

    def __init__(self, config: DatasetConfig, classes: ClassLookup | None = None) -> None:
        super().__init__(config, classes)
        self._shapely = import_optional("shapely", "gis")
        labels: Any = config.labels
        listed_count = sum(len(labels.get(split, [])) for split in SPLITS) if isinstance(labels, dict) else len(labels)
        # The files under labels: stay loaded, and so does the current raster's own.
        self._load_layer = lru_cache(listed_count + 1)(self._read_layer)

    def read(self, file: Path, image: ImageReader) -> list[Annotation | LabelIssue]:
        path = Path(str(image.name))
        layer, labels, unreported_issues = self._load_layer(file)
        if layer.is_in_pixels and image.georeference is None:
            if file.stem != path.stem:
                return [LabelIssue(file, "", f"it has no CRS, so to label {path.name} it must have that file's stem.")]
            indices, shapes = _find_pixel_features(layer)
        elif image.georeference is None:
            reason = f", but {image.missing_georeference_reason}" if image.missing_georeference_reason else ""
            return [LabelIssue(path, "", f"GIS labels need a georeferenced raster with a CRS{reason}.")]
        elif layer.is_in_pixels:
            raise InputFileError(file, "it has no CRS.")
        else:
            margin = math.ceil(max(compute_point_radii(self.config, image) or [0]))  # a box may reach into the raster
            width, height = image.size
            indices, shapes = layer.find_features(
                image.georeference, (-margin, -margin, width + margin, height + margin)
            )
        items = self._convert_features(layer, indices, shapes, labels, image)
        if not items and len(layer.shapes) > len(unreported_issues) and file.stem == path.stem:
            items.append(LabelIssue(file, "", f"none of its features lies on {image.name}. Check both files' CRS."))
        items += unreported_issues
        unreported_issues.clear()
        return items

    def _convert_features(
        self, layer: VectorLayer, indices: Array, shapes: Array, labels: list[str | int | None], image: ImageReader
    ) -> list[Annotation | LabelIssue]:
        """Return the objects of the features at `indices`, whose `shapes` are in the pixels of `image`."""
        items: list[Annotation | LabelIssue] = []
        window, radii = image.full_window, compute_point_radii(self.config, image)
        is_simple, is_point = self._find_simple_polygons(shapes, window), self._shapely.get_dimensions(shapes) == 0
        for position, (index, shape) in enumerate(zip(indices, shapes, strict=True)):
            location = layer.describe_feature(index)
            if is_point[position]:
                objects = self._convert_points(shape, radii, window) if radii else []
            else:
                parts = [(shape, shape)] if is_simple[position] else self._clip_objects(shape, window)
                objects = [
                    self._convert_polygons(whole, visible, window, is_simple[position]) for whole, visible in parts
                ]
            for annotation in objects:
                if annotation is None:
                    items.append(LabelIssue(layer.file, location, "dropped a polygon with no area.", is_fatal=False))
                elif (label := labels[index]) is None:
                    message = "its class attribute is empty. Fill it in, or delete the feature."
                    items.append(LabelIssue(layer.file, location, message))
                else:
                    items.append(annotation._replace(label=label, location=location))
        return items

    def list_source_files(self, file: Path) -> list[Path]:
        return [file, *list_sidecar_files(file)]

    def _read_layer(self, file: Path) -> tuple[VectorLayer, list[str | int | None], list[LabelIssue]]:
        """Return the layer, each feature's class (None if it states none), and the issues of the whole file."""
        shapely, layer = self._shapely, VectorLayer(file, allows_pixels=True)
        is_empty = shapely.is_missing(layer.shapes) | shapely.is_empty(layer.shapes)
        labels = [None] * len(is_empty) if is_empty.all() else self._read_classes(file, layer)
        dimensions = shapely.get_dimensions(layer.shapes)
        has_box = (dimensions == 2) | ((dimensions == 0) & bool(self.config.point_box_size and not layer.is_in_pixels))
        for index in np.flatnonzero(~is_empty & ~has_box):
            if (label := labels[index]) is None or self.classes.get_class_id(label) != IGNORED_CLASS_ID:
                hint = " For points, give a box's side in meters as --point-box-size." if dimensions[index] == 0 else ""
                raise InputFileError(file, f"{layer.describe_feature(index)} is not a polygon, so it has no box.{hint}")
        message = "dropped a feature with no geometry."
        issues = [LabelIssue(file, layer.describe_feature(index), message, False) for index in np.flatnonzero(is_empty)]
        return layer, labels, issues

    def _read_classes(self, file: Path, layer: VectorLayer) -> list[Any]:
        values, names = self._select_class_field(layer), self.config.names
        has_one_name = len(names) == 1
        # The class of a feature that states none. With single_class, any name is class 0.
        default = None
        if has_one_name or self.classes.single_class:
            default = names[0] if has_one_name else "item"
        has_known_class = any(map(self.classes.has_name, set(values) - {None}))
        if has_one_name and not self.config.class_field and not has_known_class:
            values = []  # the attribute is not a class, but a species or a street name, for example
        if not values and default is None:
            raise InputFileError(
                file, f"name the class's field as class_field: in the YAML. It has {format_list(layer.fields, 20)}."
            )
        # Where names: or aliases: has numeric codes, a number is such a code; otherwise it is an index into names:.
        has_codes = any(map(INTEGER_PATTERN.fullmatch, [*names, *self.config.aliases]))

        def parse_label(value: str | None) -> str | int | None:
            if value is None:
                return default
            return int(value) if INTEGER_PATTERN.fullmatch(value) and not has_codes else value

        return list(map(parse_label, values)) if values else [default] * len(layer.shapes)

    def _select_class_field(self, layer: VectorLayer) -> list[Any]:
        """Return the values of `class_field:`, or else of the best of CLASS_FIELDS; no values if there is none."""
        if (field := self.config.class_field) is not None:
            return [] if field == NO_CLASS_FIELD else layer.get_texts(find_field(layer, field))

        def compute_rank(values: list[Any]) -> tuple[bool, bool]:
            # Names win over ids, which go stale when a name is edited or when names: has another order.
            texts = set(values) - {None}
            return any(map(self.classes.has_name, texts)), not all(map(INTEGER_PATTERN.fullmatch, texts))

        field_keys = set(map(str.lower, layer.fields))
        columns = [layer.get_texts(find_field(layer, key)) for key in CLASS_FIELDS if key in field_keys]
        return max(filter(any, columns), key=compute_rank, default=[])

    def _find_simple_polygons(self, shapes: Array, window: Window) -> Array:
        """Return the (n,) mask of single valid polygons inside `window`, which need no repair or clipping."""
        shapely = self._shapely
        bounds, window_box = Boxes(shapely.bounds(shapes)), Boxes(window)
        is_inside = ((bounds.top_left >= window_box.top_left) & (bounds.bottom_right <= window_box.bottom_right)).all(1)
        return is_inside & (shapely.get_type_id(shapes) == POLYGON_TYPE_ID) & shapely.is_valid(shapes)

    def _clip_objects(self, shape: Any, window: Window) -> Iterator[tuple[Array, Array]]:
        """Yield each object of `shape` in `window`: its polygons and their visible parts (none if it has no area)."""
        shapely, window_polygon = self._shapely, self._shapely.box(*window)
        for polygons in self._group_parts(shape):
            if shapely.intersects(shapely.envelope(polygons), window_polygon).any():
                # Clipping is undefined for a ring that crosses itself or has collapsed to a line.
                valid_parts = list_polygons(shapely.make_valid(polygons))
                visible_parts = list_polygons(shapely.intersection(valid_parts, window_polygon))
                if len(visible_parts) or not len(valid_parts):
                    yield polygons, visible_parts

    def _convert_polygons(self, polygons: Any, visible_parts: Any, window: Window, is_whole: bool) -> Annotation | None:
        """The box is that of the visible parts: for a slanted object, it is smaller than the whole one's, clipped."""
        points, visible_points = map(self._shapely.get_coordinates, (polygons, visible_parts))
        if not len(visible_points):
            return None
        corners = points[:4].ravel().tolist() if len(points) == 5 else None  # a ring repeats its first point
        if self.box_type == "oriented":
            corners = corners or compute_outline(points.ravel().tolist())
            if not is_whole:  # the whole object gives the angle, and its visible part the extent
                visible_box = RotatedBoxes.from_corners(np.reshape(corners, (1, 4, 2))).clip(Boxes(window))
                corners = visible_box.corners.ravel().tolist()
        return Annotation("", compute_bounding_box(visible_points.ravel().tolist()), corners=corners)

    def _convert_points(self, shape: Any, radii: tuple[float, float], window: Window) -> list[Annotation | None]:
        """Return a box around each point of `shape`, if a part of that box is in `window`."""
        centers = self._shapely.get_coordinates(shape)
        boxes = Boxes.from_extents(centers - radii, centers + radii)
        visible_boxes = boxes[boxes.compute_intersection(Boxes(window)) > 0]
        return [Annotation("", tuple(box), is_point=True) for box in visible_boxes.array.tolist()]

    def _group_parts(self, shape: Any) -> list[Array]:
        """Return the polygons of each object in `shape`. Parts that touch, as at the antimeridian, are one object."""
        shapely, polygons = self._shapely, list_polygons(shape)
        if len(polygons) < 2:
            return [polygons]
        hulls = shapely.convex_hull(polygons)
        clusters = shapely.get_parts(shapely.union_all(shapely.buffer(hulls, MAX_PART_GAP / 2 + 1e-3)))
        groups: dict[int, list[int]] = {}
        for part_index, cluster_index in shapely.STRtree(clusters).query(hulls, "intersects").T.tolist():
            groups.setdefault(cluster_index, []).append(part_index)
        return [polygons[indices] for indices in groups.values()]


def find_field(layer: VectorLayer, name: str) -> str:
    """Return the field of `layer` that has `name`, in any case."""
    fields = {field.lower(): field for field in layer.fields} | {field: field for field in layer.fields}
    if field := fields.get(name, fields.get(name.lower())):
        return field
    raise InputFileError(
        layer.file, f"it has no class_field '{name}'. It has {format_list(layer.fields, 20) or 'no field'}."
    )


def compute_point_radii(config: DatasetConfig, image: ImageReader) -> tuple[float, float] | None:
    """Return half of `point_box_size` in the pixels of `image`, along x and y; None without it or a georeference."""
    if not config.point_box_size or image.georeference is None:
        return None
    x_gsd, y_gsd = compute_gsd(image.georeference, image.size)
    return config.point_box_size / 2 / x_gsd, config.point_box_size / 2 / y_gsd


def _find_pixel_features(layer: VectorLayer) -> tuple[Array, Array]:
    """Return the indices and the shapes, in pixels, of a layer whose coordinates are (column, -row)."""
    shapely = import_optional("shapely", "gis")
    indices = np.flatnonzero(Boxes(shapely.bounds(layer.shapes)).is_finite)
    return indices, shapely.transform(layer.shapes[indices], lambda points: points * (1, -1))
