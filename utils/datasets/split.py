"""Reading the splits of a dataset: each image's size and labels, and their issues."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from utils.core.choices import BoxType
from utils.core.console import create_progress_bar
from utils.core.errors import SkyoloError
from utils.datasets.areas import AreaOutsideRegions
from utils.datasets.config import Dataset
from utils.datasets.duplicates import have_same_content
from utils.datasets.formats.gis import compute_point_radii
from utils.datasets.holdout import hold_out_val
from utils.datasets.label_reader import LabelReader, UnreadableLabelFileError
from utils.datasets.labeled_ground import assign_labeled_areas, restrict_for_scoring, restrict_for_training
from utils.datasets.labels import LabelIssue
from utils.datasets.merging import merge_splits
from utils.datasets.oriented import convert_to_oriented
from utils.datasets.samples import Sample, Split
from utils.datasets.selection import ImageCatalog
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import open_image
from utils.structures.labels import Labels

__all__ = ["Sample", "Split", "read_split", "read_splits"]


def read_split(
    dataset: Dataset,
    name: str,
    band_config: BandConfig,
    may_be_unlabeled: bool = False,
    single_class: bool = False,
    box_type: BoxType = "horizontal",
) -> Split:
    """Read the image headers and labels of the split `name`. Nothing is cached, and nothing is written.

    Unless `may_be_unlabeled`, a split with no label file at all raises SkyoloError.
    With `single_class`, any class id or name that is not under `ignore:` is accepted, and becomes class 0.
    """
    return read_splits(dataset, [name], band_config, may_be_unlabeled, single_class, box_type)[0]


def read_splits(
    dataset: Dataset,
    names: Sequence[str],
    band_config: BandConfig,
    may_be_unlabeled: bool = False,
    single_class: bool = False,
    box_type: BoxType = "horizontal",
) -> list[Split]:
    """Do what `read_split` does for each of `names`. Where val is held out from train, both are read once."""
    splits_by_part = []
    for part in dataset.parts:
        splits: dict[str, Split] = {}
        for name in names:
            if name not in splits:
                listed_name = "train" if name == "val" and part.holds_out_val else name
                split = _read_listed_split(part, listed_name, band_config, may_be_unlabeled, single_class, box_type)
                holds_out_val = listed_name == "train" and part.holds_out_val and ("val" in names or _states_val(part))
                splits |= _restrict_to_ground(split, part, listed_name, holds_out_val)
        splits_by_part.append([splits[name] for name in names])
    if len(splits_by_part) == 1:
        return splits_by_part[0]
    return [merge_splits(dataset, group, single_class) for group in zip(*splits_by_part, strict=True)]


def _states_val(dataset: Dataset) -> bool:
    """Return whether anything implies a held-out val. If not, `val.py --task train` scores all that `train:` lists."""
    config = dataset.config
    return bool(config.val_fraction or config.val_area or dataset.previous_run or not dataset.yaml_files)


def _restrict_to_ground(split: Split, dataset: Dataset, name: str, holds_out_val: bool) -> dict[str, Split]:
    """Apply the labeled area to the split that the YAML lists under `name`. Return it, and any val that is held out."""
    split = assign_labeled_areas(split, dataset, name)
    if holds_out_val:
        return dict(zip(("train", "val"), hold_out_val(split, dataset), strict=True))
    restrict_sample = restrict_for_training if name == "train" else restrict_for_scoring
    return {name: replace(split, samples=list(map(restrict_sample, split.samples)))}


def _read_listed_split(
    dataset: Dataset, name: str, band_config: BandConfig, may_be_unlabeled: bool, single_class: bool, box_type: BoxType
) -> Split:
    """Read the images that the YAML of one dataset lists under `name`."""
    catalog = ImageCatalog(dataset)
    label_reader = LabelReader(catalog, name, single_class, box_type)
    images, list_issues = catalog.select_images(name)
    samples, unlabeled_images, image_issues = _read_samples(images, label_reader, band_config, name)

    is_labeled = not samples or len(unlabeled_images) < len(images)
    if not is_labeled and not may_be_unlabeled:
        raise dataset.create_missing_data_error(
            f"found no {dataset.config.format} labels for the {name} split. Those of {images[0]} should be at "
            f"{label_reader.finder.get_expected_path(images[0])}; format: and labels: in the YAML change that."
        )
    background_count = skipped_count = 0
    unlabeled_policy = dataset.config.unlabelled or label_reader.label_format.unlabeled_policy
    if is_labeled and unlabeled_policy == "skip":
        samples = [sample for sample in samples if sample.path not in unlabeled_images]
        skipped_count = len(unlabeled_images)
    elif is_labeled:
        background_count = len(unlabeled_images)

    source_files = [*dataset.yaml_files, *catalog.list_files, *images, *label_reader.source_files]
    split = Split(
        name=name,
        samples=samples,
        issues=list(dict.fromkeys([*list_issues, *image_issues, *label_reader.issues])),
        category_ids=label_reader.get_category_ids(),
        background_count=background_count,
        skipped_count=skipped_count,
        is_labeled=is_labeled,
        source_files=list(dict.fromkeys(source_files)),
    )
    if box_type == "oriented":
        split = convert_to_oriented(split, dataset)
    return split.as_training_data() if name != "train" and _equals_train_split(catalog, images) else split


def _read_samples(
    images: list[Path], label_reader: LabelReader, band_config: BandConfig, split_name: str
) -> tuple[list[Sample], set[Path], list[LabelIssue]]:
    """Return a sample for each readable image, the images that no label file covers, and the others' issues."""
    samples, unlabeled_images, issues = [], set(), []
    for image in create_progress_bar(images, desc=f"Reading {split_name}", unit="image"):
        try:
            reader = open_image(image, band_config)
            reader.close()
            labels = label_reader.read_labels(image, reader)
        except UnreadableLabelFileError:
            continue  # label_reader.issues has the reason, once for each file
        except SkyoloError as error:
            issues.append(LabelIssue.from_error(image, error))
            continue
        if labels is None:
            unlabeled_images.add(image)
            labels = Labels.create_empty()
        labeled_area = None
        if ignored_regions := label_reader.ignored_regions.get(image):
            labeled_area = AreaOutsideRegions(ignored_regions).crop_to_window(reader.full_window)
            labels = labels[labeled_area.contains_boxes(labels.boxes)] if labeled_area else labels
        samples.append(
            Sample(
                image,
                reader.size,
                labels,
                label_reader.label_format.get_image_id(image),
                georeference=reader.georeference,
                labeled_area=labeled_area,
                point_radii=compute_point_radii(label_reader.label_format.config, reader),
            )
        )
    return samples, unlabeled_images, issues


def _equals_train_split(catalog: ImageCatalog, images: list[Path]) -> bool:
    try:
        return have_same_content(catalog.select_images("train")[0], images)
    except SkyoloError:  # validation does not need a train split
        return False
