"""Deciding the labeled area of each raster, and restricting a sample to a part of its ground."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from utils.core.console import log
from utils.core.errors import import_optional
from utils.core.types import Array, Window
from utils.datasets.areas import PolygonArea, clip_geometry
from utils.datasets.assumed_area import estimate_labeled_areas
from utils.datasets.config import ALL_GROUND, Dataset
from utils.datasets.crops import MIN_VISIBLE_FRACTION, crop_sample
from utils.datasets.formats.vector_files import VectorLayer, has_layer
from utils.datasets.formats.vector_sources import FORMAT_NAMES
from utils.datasets.map_shapes import MapShapes
from utils.datasets.samples import Sample, Split, SplitRecord
from utils.datasets.saved_split import LABELED_AREA, load_saved_labeled_area
from utils.io.input_errors import InputFileError
from utils.structures.boxes import Boxes
from utils.structures.rotated_boxes import RotatedBoxes


def assign_labeled_areas(split: Split, dataset: Dataset, name: str) -> Split:
    """Give each raster of the split `name` its `labeled_area`, and skip those that have none. No label is changed."""
    split = _find_labeled_areas(split, dataset, name)
    if not dataset.is_gis and dataset.config.labeled_area in (None, ALL_GROUND):
        return split
    areas = [(get_ground(sample), sample.georeference) for sample in split.samples if sample.georeference]
    return replace(split, records=[SplitRecord(labeled_areas=areas, label_key=dataset.label_key)])


def _find_labeled_areas(split: Split, dataset: Dataset, name: str) -> Split:
    stated_file, samples = dataset.config.labeled_area, split.samples
    if stated_file == ALL_GROUND or not samples:
        return split
    if stated_file:
        file = dataset.resolve_path(stated_file)
        geometries = find_stated_ground(file, LABELED_AREA, samples)[1]
        split, origin = replace(split, source_files=[*split.source_files, file]), f"by {file.name}"
    elif dataset.is_gis and all(sample.georeference for sample in samples) and any(len(s.labels) for s in samples):
        geometries, origin = _find_unstated_ground(split, dataset, name)
    else:
        return split
    labeled_samples = [
        set_ground(sample, geometry) for sample, geometry in zip(samples, geometries, strict=True) if geometry.area >= 1
    ]
    fraction = sum(geometry.area for geometry in geometries) / sum(math.prod(sample.size) for sample in samples)
    log.info(f"The labeled area is {fraction:.1%} of the rasters under {name}, {origin}.")
    outside_count = sum(
        int((~PolygonArea(geometry).contains_boxes(sample.labels.boxes)).sum())
        for sample, geometry in zip(samples, geometries, strict=True)
    )
    if outside_count:
        log.warning(f"{outside_count:,} label(s) under {name} lie outside the labeled area, and are left out.")
    skipped_count = split.skipped_count + len(samples) - len(labeled_samples)
    return replace(split, samples=labeled_samples, skipped_count=skipped_count)


def find_stated_ground(file: Path, layer_name: str, samples: Sequence[Sample]) -> tuple[MapShapes, list[Any]]:
    """Return the polygons of `file`, and their part on each of `samples`. Raises SkyoloError if there is none."""
    polygons = VectorLayer(file, layer_name).to_areas()
    if not len(polygons.shapes):
        raise InputFileError(file, "it has no polygon with an area.")
    for sample in samples:
        if sample.georeference is None:
            raise InputFileError(sample.path, f"it is not georeferenced, so the polygons of {file} are not on it.")
    geometries = [find_ground([polygons], sample) for sample in samples]
    if not any(geometry.area for geometry in geometries):
        raise InputFileError(
            file, f"none of its polygons lies on {samples[0].path} or another raster. Check their CRS."
        )
    return polygons, geometries


def find_ground(layers: Sequence[MapShapes], sample: Sample) -> Any:
    """Return the union of the polygons of `layers` on a whole raster, in its pixels."""
    assert sample.georeference
    parts = [part for layer in layers for part in layer.find_polygons(sample.georeference, sample.size)]
    return import_optional("shapely", "gis").union_all(parts)


def _find_unstated_ground(split: Split, dataset: Dataset, name: str) -> tuple[list[Any], str]:
    """Return each sample's labeled ground where the user states none, and the words for its origin."""
    samples = split.samples
    if saved_area := load_saved_labeled_area(dataset):
        geometries = [find_ground([saved_area], sample) for sample in samples]
        if any(geometry.area for geometry in geometries):
            return geometries, f"as in {dataset.previous_run}"

    # A label file may hold the ground that detect.py searched. A file that has one raster's stem is that raster's.
    listed_files = set(dataset.resolve_label_paths(name))
    layers_by_stem: dict[str | None, list[MapShapes]] = defaultdict(list)
    label_files = [file for file in split.source_files if file.suffix.lower() in FORMAT_NAMES]
    for file in label_files:
        if has_layer(file, LABELED_AREA):
            layers_by_stem[None if file in listed_files else file.stem].append(
                VectorLayer(file, LABELED_AREA).to_areas()
            )
    searched = [find_ground(layers_by_stem[None] + layers_by_stem[sample.path.stem], sample) for sample in samples]

    other_boxes = [
        sample.labels.boxes.bounding_boxes[~PolygonArea(geometry).contains_boxes(sample.labels.boxes)]
        for sample, geometry in zip(samples, searched, strict=True)
    ]
    assumed = estimate_labeled_areas(other_boxes, [sample.size for sample in samples])
    label_stems, geometries = {file.stem for file in label_files}, []
    for sample, searched_ground, assumed_ground in zip(samples, searched, assumed, strict=True):
        ground = searched_ground.union(assumed_ground) if searched_ground.area else assumed_ground
        is_background = sample.path.stem in label_stems or dataset.config.unlabelled == "background"
        geometries.append(get_ground(sample) if is_background and ground.is_empty else ground)
    if not any(map(len, other_boxes)):
        return geometries, f"by the labels' layer {LABELED_AREA}"
    return geometries, (
        "assumed to be the ground near labels. It is saved as labeled_area.gpkg: correct it and give it "
        f"as --labeled-area, or give --labeled-area {ALL_GROUND} if every object has a label"
    )


def get_ground(sample: Sample) -> Any:
    """Return the labeled ground of `sample` as a shapely geometry, in its pixels."""
    if isinstance(sample.labeled_area, PolygonArea):
        return sample.labeled_area.geometry
    return import_optional("shapely", "gis").box(0, 0, *sample.size)


def set_ground(sample: Sample, geometry: Any) -> Sample:
    """Return `sample` with `geometry` as its labeled area, and with the same labels."""
    is_whole = geometry.area > math.prod(sample.size) - 1
    return replace(sample, labeled_area=None if is_whole else PolygonArea(geometry))


def restrict_for_training(sample: Sample) -> Sample:
    """Clip each label to its part inside the labeled area, as a crop does, and drop it if too little is."""
    if not isinstance(sample.labeled_area, PolygonArea):
        return sample
    shapely, geometry, labels = import_optional("shapely", "gis"), sample.labeled_area.geometry, sample.labels
    polygons, is_touching = _find_touching_boxes(sample)
    is_kept, bounds = shapely.covers(geometry, polygons), labels.boxes.bounding_boxes.array.copy()
    is_cut = is_touching & ~is_kept
    for index in np.flatnonzero(is_cut):
        visible = clip_geometry(geometry, tuple(bounds[index])).intersection(polygons[index])
        if visible.area >= MIN_VISIBLE_FRACTION * polygons[index].area:
            is_kept[index], bounds[index] = True, visible.bounds
    boxes = labels.boxes.clip(Boxes(bounds)).select_where(is_cut, labels.boxes)
    return replace(sample, labels=labels.with_boxes(boxes)[is_kept])


def restrict_for_scoring(sample: Sample, limits: Window | None = None) -> Sample:
    """Return a window around the labeled area, within `limits`. An object centered outside it counts neither way."""
    if not isinstance(sample.labeled_area, PolygonArea):
        return sample
    # With this margin an unlabeled object at the area's edge is seen whole, and so is detected with its true center.
    margin = np.median(sample.labels.boxes.sizes.max(1)) if len(sample.labels) else 0
    bounds = Boxes(sample.labeled_area.geometry.bounds).expand(margin).clip(Boxes(limits or (0, 0, *sample.size)))
    left, top, right, bottom = bounds.array[0].tolist()
    window = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
    nearby = replace(
        sample, labels=sample.labels[sample.labels.boxes.bounding_boxes.compute_intersection(Boxes(window)) > 0]
    )
    labels = nearby.labels[_find_touching_boxes(nearby)[1]]
    labels = replace(labels, is_difficult=labels.is_difficult | ~sample.labeled_area.contains_boxes(labels.boxes))
    if window == (0, 0, *sample.size):
        return replace(sample, labels=labels)
    block = crop_sample(sample, window, labels)
    if isinstance(block.labels.boxes, RotatedBoxes):  # scored by their corners, of which only this part is visible
        is_cut = labels.boxes.bounding_boxes.compute_ioa(Boxes(window)) < 1
        corners = np.where(is_cut[:, None, None], block.labels.boxes.corners, block.labels.corners)
        block = replace(block, labels=replace(block.labels, corners=corners))
    return replace(block, image_id=f"{sample.path.stem}_{window[0]}_{window[1]}")


def _find_touching_boxes(sample: Sample) -> tuple[Array, Array]:
    """Return the (n,) boxes as shapely polygons, and the mask of those that overlap the labeled ground."""
    shapely, geometry = import_optional("shapely", "gis"), get_ground(sample)
    shapely.prepare(geometry)
    polygons = shapely.polygons(sample.labels.boxes.corners)
    return polygons, shapely.intersects(geometry, polygons)
