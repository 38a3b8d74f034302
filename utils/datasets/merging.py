"""Several datasets as one, whose classes are matched by name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from utils.core.console import log
from utils.core.errors import SkyoloError, format_list
from utils.datasets.classes import IGNORED_CLASS_ID, ClassLookup
from utils.datasets.config import Dataset, DatasetConfig, normalize_class_name
from utils.datasets.label_reader import get_format_class
from utils.datasets.samples import Sample, Split

MAX_LISTED_CLASSES = 30


def merge_datasets(parts: Sequence[Dataset]) -> Dataset:
    """Return one dataset with the classes that any of `parts` labels, in order of first appearance."""
    if len(parts) == 1:
        return parts[0]
    labeled_names = [list(_find_labeled_names(part).values()) for part in parts]
    names_by_key: dict[str, str] = {}
    for name in (name for names in labeled_names for name in names):
        names_by_key.setdefault(normalize_class_name(name), name)
    if not names_by_key:
        raise SkyoloError(f"{format_list(part.file for part in parts)}: ignore: leaves no class.")
    for part, names in zip(parts, labeled_names, strict=True):
        log.info(f"{part.file.name} labels {format_list(names, MAX_LISTED_CLASSES)}.")

    # The labels use their own YAML's aliases: and ignore:. The merged ones serve the classes of weights.
    def is_other_name(name: str) -> bool:
        return not name.isdecimal() and normalize_class_name(name) not in names_by_key

    all_aliases = [item for part in reversed(parts) for item in part.config.aliases.items()]
    aliases = {alias: name for alias, name in all_aliases if is_other_name(alias) and not is_other_name(name)}
    alias_keys = set(map(normalize_class_name, aliases))
    other_names = (name for part in parts for name in (*part.config.ignore, *part.config.aliases, *part.names))
    protocols = {part.config.protocol for part in parts}
    config = DatasetConfig(
        names=list(names_by_key.values()),
        aliases=aliases,
        ignore=[name for name in other_names if is_other_name(name) and normalize_class_name(name) not in alias_keys],
        protocol=protocols.pop() if len(protocols) == 1 else "coco",
        point_box_size=next(filter(None, (part.config.point_box_size for part in parts)), None),
    )
    file = Path(" + ".join(part.file.name for part in parts))
    yaml_files = tuple(yaml_file for part in parts for yaml_file in part.yaml_files)
    return Dataset(config, file, parts[0].root, yaml_files, merged_datasets=tuple(parts))


def _find_labeled_names(dataset: Dataset) -> dict[int, str]:
    """Return, by class id, the classes of `names:` that remain once `aliases:` and `ignore:` are applied."""
    lookup = ClassLookup(dataset.config, first_id=get_format_class(dataset).first_class_id)
    class_ids = set(map(lookup.get_class_id, [*range(len(dataset.names)), *dataset.config.aliases]))
    return {class_id: name for class_id, name in enumerate(dataset.names) if class_id in class_ids}


def merge_splits(dataset: Dataset, splits: Sequence[Split], single_class: bool) -> Split:
    """Join one split of each of `dataset.parts`, with the class ids of `dataset`."""
    is_training_data = all(split.is_training_data for split in splits)
    samples: list[Sample] = []
    for index, (part, split) in enumerate(zip(dataset.parts, splits, strict=True)):
        if split.is_training_data and not is_training_data:
            log.warning(f"{part.file.name}: it has no images apart from its training images, so it is not scored.")
            continue
        part_samples = [replace(sample, dataset_index=index) for sample in split.samples]
        samples += part_samples if single_class else _convert_class_ids(part_samples, part, dataset.names)
    return Split(
        name=next(split.name for split in splits if split.is_training_data == is_training_data),
        samples=samples,
        issues=[issue for split in splits for issue in split.issues],
        category_ids=[0] if single_class else list(range(len(dataset.names))),
        background_count=sum(split.background_count for split in splits),
        skipped_count=sum(split.skipped_count for split in splits),
        is_labeled=all(split.is_labeled for split in splits),
        source_files=[file for split in splits for file in split.source_files],
        is_training_data=is_training_data,
        records=[record for split in splits for record in split.records],
    )


def _convert_class_ids(samples: list[Sample], part: Dataset, merged_names: Sequence[str]) -> list[Sample]:
    """Return the `samples` of `part` with class ids that index `merged_names`, and with `labeled_class_ids`."""
    merged_ids = {normalize_class_name(name): class_id for class_id, name in enumerate(merged_names)}
    id_map = np.full(len(part.names), IGNORED_CLASS_ID, np.int64)
    for class_id, name in _find_labeled_names(part).items():
        id_map[class_id] = merged_ids[normalize_class_name(name)]
    labeled_ids = tuple(sorted(set(id_map.tolist()) - {IGNORED_CLASS_ID}))
    labeled_class_ids = None if len(labeled_ids) == len(merged_names) else labeled_ids
    converted = []
    for sample in samples:
        labels = replace(sample.labels, class_ids=id_map[sample.labels.class_ids])
        if IGNORED_CLASS_ID in labels.class_ids:  # the number meant a position in an export's own class list
            raise SkyoloError(f"{part.file}: to merge this dataset, give aliases: and ignore: by name, not by number.")
        converted.append(replace(sample, labels=labels, labeled_class_ids=labeled_class_ids))
    return converted
