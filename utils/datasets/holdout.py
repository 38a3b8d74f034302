"""Holding out a val split from a dataset that has none: blocks of ground from rasters, or else whole images.

The choice depends on the data alone, and not on --seed, so that every run and every command makes the same one.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from utils.core.console import log
from utils.core.errors import SkyoloError, format_list, import_optional
from utils.core.types import Array
from utils.datasets.areas import PolygonArea, clip_geometry
from utils.datasets.config import Dataset
from utils.datasets.labeled_ground import (
    find_ground,
    find_stated_ground,
    get_ground,
    restrict_for_scoring,
    restrict_for_training,
    set_ground,
)
from utils.datasets.map_shapes import MapShapes, round_geometry
from utils.datasets.samples import Sample, Split, SplitRecord
from utils.datasets.saved_split import (
    LABELED_AREA,
    VAL_AREA,
    load_saved_layer,
    load_saved_val_area,
    load_saved_val_images,
)
from utils.datasets.selection import get_scene_name
from utils.io.files import compute_digest

DEFAULT_VAL_FRACTION = 0.2
BLOCK_COUNT = 25  # that the labeled area is cut into, within the next two limits
MIN_BLOCK_OBJECT_SIZES, MAX_BLOCK_SIZE = 5, 2048  # a smaller block cuts most of its objects; the size is in pixels
BLOCK_SIZE_FACTORS = (1, 0.5, 0.25, 0.125)  # tried in turn, until the labels lie in two blocks


class Block(NamedTuple):
    """A rectangle of one raster that is held out whole or not at all."""

    sample: Sample
    polygon: Any
    labeled_pixel_count: float
    class_ids: Array


def hold_out_val(split: Split, dataset: Dataset) -> tuple[Split, Split]:
    """Divide `split`, whose rasters have their labeled areas, into train and val."""
    fraction, samples = dataset.config.val_fraction, split.samples
    train_samples = list(map(restrict_for_training, samples))
    train, val = replace(split, samples=train_samples), replace(split, name="val", background_count=0, skipped_count=0)
    if not samples or any(issue.is_fatal for issue in split.issues):  # either split reports the issues
        return train, replace(val, samples=[])
    if not any(len(sample.labels) for sample in samples):
        hint = f" None of its features lies on {samples[0].path.name} or another raster. Check their CRS."
        raise SkyoloError(f"{dataset.file}: there is no labeled object.{hint if dataset.is_gis else ''}")
    val = replace(val, issues=[], records=[])
    if fraction in (0, 1):
        val = replace(val, samples=list(map(restrict_for_scoring, samples)))
        return (replace(train, samples=[]), val) if fraction else (train, val.as_training_data())
    is_spatial = dataset.config.val_area or (dataset.is_gis and all(sample.georeference for sample in samples))
    train_samples, val_samples, record = (_split_ground if is_spatial else _split_images)(samples, dataset)
    if val_file := dataset.config.val_area:
        val = replace(val, source_files=[*val.source_files, dataset.resolve_path(val_file)])
    _log_absent_classes(train_samples, val_samples, dataset.names)
    return replace(train, samples=train_samples), replace(val, samples=val_samples, records=[record])


def choose_val_groups(class_ids: Sequence[Array], sizes: Array, keys: Sequence[object], fraction: float) -> Array:
    """Return the (n,) mask of the groups to hold out, given each one's labels' class ids, its size and a unique key.

    Val first gets each class that occurs in two groups, and then about `fraction` of the size and of the labels.
    Train always keeps a group of each class.
    """
    class_count = max(int(ids.max(initial=0)) for ids in class_ids) + 1
    has_class = np.array([np.bincount(ids, minlength=class_count) > 0 for ids in class_ids])
    label_counts = np.array(list(map(len, class_ids)))
    weights = (sizes / sizes.sum() + label_counts / max(label_counts.sum(), 1)) / 2
    order = np.array(sorted(range(len(keys)), key=lambda index: compute_digest(keys[index])))
    is_val, train_group_counts = np.zeros(len(keys), bool), has_class.sum(0)

    def try_holding_out(index: int) -> bool:
        if is_val[index] or (train_group_counts[has_class[index]] < 2).any():
            return False
        is_val[index] = True
        train_group_counts[has_class[index]] -= 1
        return True

    for class_id in train_group_counts.argsort(kind="stable"):  # the rarest class has the fewest choices
        if not has_class[is_val, class_id].any():
            candidates = order[has_class[order, class_id]]
            any(map(try_holding_out, candidates[(weights[candidates] > 2 * fraction).argsort(kind="stable")]))
    val_weight = weights[is_val].sum()
    for index in order:
        if val_weight + weights[index] / 2 <= fraction and try_holding_out(index):
            val_weight += weights[index]
    return is_val


def _split_images(samples: list[Sample], dataset: Dataset) -> tuple[list[Sample], list[Sample], SplitRecord]:
    """Hold out whole images. The tiles and variants of one source image stay together."""
    groups: dict[tuple[object, str], list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[sample.path.parent, get_scene_name(sample.path)].append(sample)
    val_paths, fraction = load_saved_val_images(dataset) or (set(), 0)
    is_val = np.array([any(sample.path in val_paths for sample in group) for group in groups.values()])
    origin = f"as in {dataset.previous_run}"
    if not is_val.any():
        fraction, origin = dataset.config.val_fraction or DEFAULT_VAL_FRACTION, "chosen by their names"
        class_ids = [np.concatenate([sample.labels.class_ids for sample in group]) for group in groups.values()]
        keys = [
            (name, index) if index else name for (_, name), index in zip(groups, _count_repeats(groups), strict=True)
        ]
        is_val = choose_val_groups(class_ids, np.array(list(map(len, groups.values()))), keys, fraction)
    if not is_val.any():
        raise _create_too_small_error(dataset, "images")
    val_paths = {sample.path for group in itertools.compress(groups.values(), is_val) for sample in group}
    val_samples = [restrict_for_scoring(sample) for sample in samples if sample.path in val_paths]
    log.info(f"val: {len(val_samples):,} of the {len(samples):,} images are held out, {origin}.")
    train_samples = [restrict_for_training(sample) for sample in samples if sample.path not in val_paths]
    return train_samples, val_samples, SplitRecord(val_images=sorted(val_paths), val_fraction=fraction)


def _count_repeats(groups: dict[tuple[object, str], list[Sample]]) -> list[int]:
    """Return, for each group, how many earlier groups have its name. The dataset's location then does not matter."""
    counters: dict[str, itertools.count[int]] = defaultdict(itertools.count)
    return [next(counters[name]) for _, name in groups]


def _split_ground(samples: list[Sample], dataset: Dataset) -> tuple[list[Sample], list[Sample], SplitRecord]:
    """Hold out the stated ground, or the previous run's, or new blocks."""
    if val_file := dataset.config.val_area:
        val_area = find_stated_ground(dataset.resolve_path(val_file), VAL_AREA, samples)[0]
        return _apply_val_area(samples, val_area, 0, f"by {val_file}")
    if saved := load_saved_val_area(dataset):
        val_area, fraction = saved
        if any(PolygonArea(find_ground([val_area], s)).contains_boxes(s.labels.boxes).any() for s in samples):
            return _apply_val_area(samples, val_area, fraction, f"as in {dataset.previous_run}")
    is_scored_by_default = dataset.scores_previous_run and dataset.config.val_fraction is None
    if is_scored_by_default and (seen_layer := load_saved_layer(dataset, LABELED_AREA)):
        if not (unseen := _find_unseen(samples, seen_layer.to_areas())):
            raise SkyoloError(
                f"{dataset.previous_run} held out none of the ground that {dataset.file} labels. To score the weights "
                "on their training data, give --val-fraction 1."
            )
        log.info(f"val: all labeled ground that {dataset.previous_run} did not use.")
        return list(map(restrict_for_training, samples)), unseen, SplitRecord()
    fraction = dataset.config.val_fraction or DEFAULT_VAL_FRACTION
    hint = "; --val-fraction 1 scores all of it" if dataset.scores_previous_run else ""
    return _apply_val_area(samples, _choose_blocks(samples, dataset, fraction), fraction, f"in whole blocks{hint}")


def _find_unseen(samples: list[Sample], seen_area: MapShapes) -> list[Sample]:
    """Return val samples of the labeled ground outside `seen_area`; none unless that has a label."""
    grounds = [round_geometry(get_ground(sample).difference(find_ground([seen_area], sample))) for sample in samples]
    pairs = zip(samples, grounds, strict=True)
    unseen = [restrict_for_scoring(set_ground(sample, ground)) for sample, ground in pairs if ground.area >= 1]
    return unseen if any((~sample.labels.is_difficult).any() for sample in unseen) else []


def _apply_val_area(
    samples: list[Sample], val_area: MapShapes, fraction: float, origin: str
) -> tuple[list[Sample], list[Sample], SplitRecord]:
    """Take `val_area` out of every raster that shows it, so that overlapping rasters do not leak it either."""
    shapely = import_optional("shapely", "gis")
    train_samples, val_samples, blocks = [], [], []
    for sample in samples:
        assert sample.georeference
        ground, val_ground = get_ground(sample), shapely.Polygon()
        for polygon in val_area.find_polygons(sample.georeference, sample.size):
            block = round_geometry(polygon.difference(val_ground))
            val_ground = val_ground.union(polygon)
            if block.area >= 1:
                blocks.append((block, sample.georeference))
                labeled_block = round_geometry(clip_geometry(ground, block.bounds).intersection(block))
                if not labeled_block.buffer(-1).is_empty:  # not just a sliver along a neighboring raster's block
                    val_sample = restrict_for_scoring(set_ground(sample, labeled_block), block.bounds)
                    val_samples.append(replace(val_sample, is_held_out=True))
        train_ground = round_geometry(ground.difference(val_ground))
        if not val_ground.area or not train_ground.buffer(-1).is_empty:
            train_samples.append(restrict_for_training(set_ground(sample, train_ground)))
    val_fraction = sum(get_ground(sample).area for sample in val_samples) / sum(get_ground(s).area for s in samples)
    log.info(f"val: {val_fraction:.1%} of the labeled area is held out, {origin}.")
    return train_samples, val_samples, SplitRecord(val_blocks=blocks, val_fraction=fraction)


def _choose_blocks(samples: list[Sample], dataset: Dataset, fraction: float) -> MapShapes:
    object_sizes = np.concatenate([sample.labels.boxes.sizes.max(1) for sample in samples])
    even_size = math.sqrt(sum(get_ground(sample).area for sample in samples) / BLOCK_COUNT)
    block_size = max(min(even_size, MAX_BLOCK_SIZE), MIN_BLOCK_OBJECT_SIZES * float(np.median(object_sizes)))
    for factor in BLOCK_SIZE_FACTORS:
        blocks = _drop_repeated_ground(
            [block for s in samples for block in _cut_blocks(s, block_size * factor)], samples
        )
        if not blocks:
            continue
        sizes = np.array([block.labeled_pixel_count for block in blocks])
        is_val = choose_val_groups([block.class_ids for block in blocks], sizes, range(len(blocks)), fraction)
        val_blocks = list(itertools.compress(blocks, is_val))
        if any(len(block.class_ids) for block in val_blocks):
            return _put_on_map([(block.polygon, block.sample) for block in val_blocks])
    raise _create_too_small_error(dataset, "blocks of ground")


def _cut_blocks(sample: Sample, block_size: float) -> list[Block]:
    """Return the blocks, of about `block_size` pixels a side, that cover the labeled ground of a raster."""
    shapely, ground = import_optional("shapely", "gis"), get_ground(sample)
    left, top, right, bottom = ground.bounds
    xs, ys = (
        np.linspace(math.floor(start), math.ceil(stop), max(round((stop - start) / max(block_size, 1)), 1) + 1).round()
        for start, stop in ((left, right), (top, bottom))
    )
    polygons = shapely.box(xs[:-1], ys[:-1, None], xs[1:], ys[1:, None]).ravel()
    labels = sample.labels[PolygonArea(ground).contains_boxes(sample.labels.boxes)]
    center_xs, center_ys = labels.boxes.centers.T
    block_indices = ys[1:-1].searchsorted(center_ys) * (len(xs) - 1) + xs[1:-1].searchsorted(center_xs)
    blocks = []
    for index in np.flatnonzero(shapely.intersects(ground, polygons)):
        if (pixel_count := clip_geometry(ground, polygons[index].bounds).area) >= 1:
            blocks.append(Block(sample, polygons[index], pixel_count, labels.class_ids[block_indices == index]))
    return blocks


def _drop_repeated_ground(blocks: list[Block], samples: list[Sample]) -> list[Block]:
    """Drop each block whose center an earlier raster shows too, so that the ground is a candidate only once."""
    if len(samples) == 1:
        return blocks
    shapely = import_optional("shapely", "gis")
    footprints = [(shapely.box(0, 0, *sample.size), sample) for sample in samples]
    shapes = _put_on_map(footprints + [(block.polygon.centroid, block.sample) for block in blocks]).shapes
    block_indices, sample_indices = shapely.STRtree(shapes[: len(samples)]).query(shapes[len(samples) :], "within")
    first_indices = np.full(len(blocks), len(samples))
    np.minimum.at(first_indices, block_indices, sample_indices)
    indices_by_path = {sample.path: index for index, sample in enumerate(samples)}
    return [
        block for block, index in zip(blocks, first_indices, strict=True) if index >= indices_by_path[block.sample.path]
    ]


def _put_on_map(shapes: list[tuple[Any, Sample]]) -> MapShapes:
    """Convert `shapes`, each in the pixels of a georeferenced sample."""
    georeferences = [sample.georeference for _, sample in shapes if sample.georeference]
    return MapShapes.from_pixels([shape for shape, _ in shapes], georeferences)


def _log_absent_classes(train: list[Sample], val: list[Sample], names: Sequence[str]) -> None:
    train_ids = {class_id for sample in train for class_id in sample.labels.class_ids.tolist()}
    val_ids = {class_id for sample in val for class_id in sample.labels.class_ids[~sample.labels.is_difficult].tolist()}
    if absent_ids := sorted(train_ids - val_ids):
        log.info(f"val: no label of {format_list(names[class_id] for class_id in absent_ids)}, so no score for those.")


def _create_too_small_error(dataset: Dataset, group_name: str) -> SkyoloError:
    return SkyoloError(
        f"{dataset.file}: there is no val split, and no class has labels in two {group_name}, so none can be held out. "
        "Label more, or give --val-fraction 0 to score on the training data."
    )
