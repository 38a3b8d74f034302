"""Keeping validation images out of training."""

from dataclasses import replace
from pathlib import Path

from utils.core.console import log
from utils.datasets.duplicates import find_duplicates
from utils.datasets.labels import LabelIssue
from utils.datasets.selection import ROBOFLOW_MARKER, get_scene_name
from utils.datasets.split import Split


def separate_splits(train: Split, val: Split) -> tuple[Split, Split]:
    """Return `train` without the images that leak `val`, each recorded as an issue; and `val`.

    If the two hold the same images, `train` is kept whole and `val` is marked with `is_training_data`.
    """
    train_paths = [sample.path for sample in train.samples]
    val_paths = [sample.path for sample in val.samples if not sample.is_held_out]
    duplicates = find_duplicates(train_paths, val_paths)
    if val.is_training_data or (duplicates and duplicates == {*train_paths, *val_paths}):
        log.warning("train and val hold the same images, so every score is of training images.")
        return train, val.as_training_data()
    reasons = _find_shared_sources(train_paths, val_paths)
    reasons |= {path: "left out an image that is also in val." for path in train_paths if path in duplicates}
    samples = [sample for sample in train.samples if sample.path not in reasons]
    issues = [LabelIssue(path, "", reason, is_fatal=False) for path, reason in sorted(reasons.items())]
    if reasons and not samples:
        message = (
            "every training image is in val, or is a tile or a variant of an image in val. "
            "Give train: and val: different images, or split one directory with share: in the YAML."
        )
        issues.append(LabelIssue(min(reasons).parent, "", message))
    return replace(train, samples=samples, issues=train.issues + issues), val


def _find_shared_sources(train_paths: list[Path], val_paths: list[Path]) -> dict[Path, str]:
    """Return the training images that have the same source image as one in val, each with its message."""
    val_sources = {get_scene_name(path) for path in val_paths}
    val_derived_sources = {get_scene_name(path) for path in val_paths if get_scene_name(path) != path.stem}
    reasons = {}
    for path in train_paths:
        source = get_scene_name(path)
        if source == path.stem:
            # Equal stems alone prove nothing: train/1.jpg and val/1.jpg are usually different images.
            if source in val_derived_sources:
                reasons[path] = "left out a scene that has tiles in val."
        elif source in val_sources:
            relation = "a Roboflow variant of an image" if ROBOFLOW_MARKER in path.stem else "a tile of a scene"
            reasons[path] = f"left out {relation} that is in val."
    return reasons
