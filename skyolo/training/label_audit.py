"""Counting the labels that training cannot use."""

from collections import Counter

from skyolo.training.image_cache import TrainingImages, is_resolvable
from utils.core.console import log
from utils.core.errors import SkyoloError, format_list
from utils.datasets.split import Split
from utils.structures.instances import zip_fields

MAX_LISTED_CLASSES = 10
CROWD = "crowd regions, which mark no single object"
UNRESOLVED = "less than one network pixel long; raise --imgsz, or set crop: in the dataset YAML"
UNCROPPED = "mostly outside every crop; raise crop: in the dataset YAML"


def count_unusable_labels(train: Split, images: TrainingImages) -> dict[str, Counter[int]]:
    """Return, for each reason, the number of `train`'s labels of each class id that never reach the loss."""
    # Cropping moves and clips a box, but keeps its class and its original area, which identify it in its image.
    usable_by_key: dict[tuple[object, int, float], bool] = {}
    for sample, scale in zip(images.samples, images.scales, strict=True):
        labels = sample.labels
        usable_mask = is_resolvable(labels.boxes.sizes * scale)
        for class_id, area, is_usable in zip_fields(labels.class_ids, labels.areas, usable_mask):
            key = sample.path, class_id, area
            usable_by_key[key] = is_usable or usable_by_key.get(key, False)
    counts: dict[str, Counter[int]] = {CROWD: Counter(), UNRESOLVED: Counter(), UNCROPPED: Counter()}
    for sample in train.samples:
        labels = sample.labels
        for class_id, area, is_crowd in zip_fields(labels.class_ids, labels.areas, labels.is_crowd):
            key = sample.path, class_id, area
            if is_crowd:
                counts[CROWD][class_id] += 1
            elif key not in usable_by_key:
                counts[UNCROPPED][class_id] += 1
            elif not usable_by_key[key]:
                counts[UNRESOLVED][class_id] += 1
    return {reason: class_counts for reason, class_counts in counts.items() if class_counts}


def audit_labels(train: Split, images: TrainingImages, names: tuple[str, ...], strict: bool) -> None:
    """Log the labels that training cannot use. If `strict`, a class that loses all its labels is an error."""
    totals = Counter(class_id for sample in train.samples for class_id in sample.labels.class_ids.tolist())
    unusable = count_unusable_labels(train, images)
    for reason, counts in unusable.items():
        class_counts = (f"{count:,} {names[class_id]}" for class_id, count in counts.most_common())
        by_class = format_list(class_counts, MAX_LISTED_CLASSES)
        log.warning(f"train: {counts.total():,} of {totals.total():,} labels ({by_class}) are not used: {reason}.")
    remaining = totals - sum(unusable.values(), Counter())
    if strict and (lost_class_ids := sorted(totals.keys() - remaining.keys())):
        reasons = [reason for reason, counts in unusable.items() if counts.keys() & lost_class_ids]
        lost_names = format_list((names[class_id] for class_id in lost_class_ids), MAX_LISTED_CLASSES)
        raise SkyoloError(
            f"Training can use no label of {lost_names}. They are {'; or '.join(reasons)}. "
            "To train without a class, list it under ignore: in the dataset YAML."
        )
    if totals and (absent_names := [name for class_id, name in enumerate(names) if class_id not in totals]):
        listed_names = format_list(absent_names, MAX_LISTED_CLASSES)
        log.info(f"train: no label of {listed_names}. Such a class is detected only if the initial weights know it.")
