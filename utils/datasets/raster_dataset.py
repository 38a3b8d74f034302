"""A dataset with no YAML: rasters, and vector files whose attributes give the classes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from utils.core.console import log
from utils.core.errors import SkyoloError, format_list
from utils.datasets.config import Dataset, DatasetConfig, SplitConfig, normalize_class_name
from utils.datasets.formats.gis import CLASS_FIELDS, NO_CLASS_FIELD, GisFormat, find_field
from utils.datasets.formats.vector_files import VectorLayer
from utils.datasets.label_files import is_label_directory
from utils.datasets.selection import select_images
from utils.io.input_errors import InputFileError
from utils.io.listing import list_files

MAX_CLASS_COUNT = 100  # a field with more values holds identifiers or notes
MIN_IDENTIFIER_COUNT = 10  # from this many values on, a field in which few repeat holds identifiers
MAX_LISTED_CLASSES = 30


def build_raster_dataset(rasters: Sequence[Path], label_paths: Sequence[Path], class_field: str | None) -> Dataset:
    """Return the dataset of `rasters` (files or directories), labeled by the vector files or directories `label_paths`.

    With a `class_field` of None the field is chosen, and with NO_CLASS_FIELD all features have one class.
    """
    for path in (*rasters, *label_paths):
        if not path.exists():
            raise InputFileError(path, "no such file or directory.")
    config = DatasetConfig(
        names=[label_paths[0].absolute().stem],
        format="gis",
        train=SplitConfig(images=[str(path.absolute()) for path in rasters]),
        labels=[str(path.absolute()) for path in label_paths],
        class_field=NO_CLASS_FIELD,
    )
    dataset = Dataset(config, label_paths[0], Path.cwd(), ())
    if class_field != NO_CLASS_FIELD:
        layers = (VectorLayer(file, allows_pixels=True) for file in _list_label_files(dataset))
        field, names = _read_class_names([layer for layer in layers if len(layer.shapes)], class_field)
        if names:
            log.info(f"The classes are those of the field '{field}': {format_list(names, MAX_LISTED_CLASSES)}.")
            return replace(dataset, config=config.model_copy(update={"names": names, "class_field": field}))
    log.info(f"There is one class, '{config.names[0]}'. --class-field names a field that holds several.")
    return dataset


def adapt_to_classes(dataset: Dataset, weights_names: Sequence[str]) -> Dataset:
    """Prepare a dataset with no YAML to score weights that have `weights_names`. Any other is returned as it is.

    A single class that no field names takes the weights' single name. Classes that the labels lack are not scored.
    """
    config = dataset.config
    if dataset.yaml_files or dataset.merged_datasets:
        return dataset
    if config.class_field == NO_CLASS_FIELD and len(weights_names) == 1:
        return replace(dataset, config=config.model_copy(update={"names": list(weights_names)}))
    class_keys = set(map(normalize_class_name, config.names))
    other_names = [name for name in weights_names if normalize_class_name(name) not in class_keys]
    if len(other_names) == len(weights_names):
        raise SkyoloError(
            f"{dataset.file} has the classes {format_list(config.names)}, and the weights have "
            f"{format_list(weights_names, 20)}. Choose another field with --class-field, or use --single-cls."
        )
    if other_names:
        log.info(f"{dataset.file} has no {format_list(other_names, MAX_LISTED_CLASSES)}, so those are not scored.")
    return replace(dataset, config=config.model_copy(update={"ignore": other_names}))


def _list_label_files(dataset: Dataset) -> list[Path]:
    """Return the listed files, and those in the listed directories that have a raster's stem."""
    files = []
    for path in dataset.resolve_label_paths("train"):
        if is_label_directory(path):
            stems = {image.stem for image in select_images(dataset, "train")[0]}
            files += [file for file in list_files(path, GisFormat.suffixes) if file.stem in stems]
        else:
            files.append(path)
    return files


def _read_class_names(layers: list[VectorLayer], stated_field: str | None) -> tuple[str | None, list[str]]:
    """Return the class field and its sorted values, of which those that differ only in case or spaces are one."""
    fields = [find_field(layer, stated_field) if stated_field else _choose_class_field(layer) for layer in layers]
    if len({field and field.lower() for field in fields}) > 1:
        choices = (f"{layer.file.name} in {field or 'none'}" for layer, field in zip(layers, fields, strict=True))
        raise SkyoloError(
            f"The labels hold their classes in different fields ({format_list(choices)}). Give --class-field."
        )
    names_by_key: dict[str, str] = {}
    for layer, field in zip(layers, fields, strict=True):
        for name in dict.fromkeys(filter(None, layer.get_texts(field))) if field else ():
            names_by_key.setdefault(normalize_class_name(name), name)
    if stated_field and layers and not names_by_key:
        raise InputFileError(layers[0].file, f"its field '{stated_field}' is empty in every feature.")
    return next(iter(fields), None), [names_by_key[key] for key in sorted(names_by_key)]


def _choose_class_field(layer: VectorLayer) -> str | None:
    """Return the field that holds the classes, or None. Raises SkyoloError if several could, equally well."""
    if {"class", "name", "confidence"} <= layer.fields.keys():  # detect.py's layer, whose ids go stale on a rename
        return "name"
    ranks = {field: rank for field in layer.fields if (rank := _rank_field(layer, field)) is not None}
    best_fields = [field for field, rank in ranks.items() if rank == max(ranks.values())]
    if len(best_fields) < 2:
        return next(iter(best_fields), None)
    if not any(len(set(layer.get_texts(field)) - {None}) > 1 for field in best_fields):
        return None  # each has one value, so there is one class
    raise InputFileError(
        layer.file,
        f"each of the fields {format_list(best_fields, 20)} could hold the classes. Choose one with --class-field, "
        f"or give --class-field '{NO_CLASS_FIELD}' for one class.",
    )


def _rank_field(layer: VectorLayer, field: str) -> int | None:
    """Return how clearly `field` holds classes, where more is clearer; None if it cannot."""
    values = list(filter(None, layer.get_texts(field)))
    class_count = len(set(map(normalize_class_name, set(values))))
    is_text = any(isinstance(value, str) for value in layer.fields[field])
    has_class_name = field.lower() in CLASS_FIELDS
    if not values:
        return None
    if not has_class_name or field.lower() == "name":  # a name may be that of one ship or building
        is_identifier = class_count > MAX_CLASS_COUNT or class_count >= max(MIN_IDENTIFIER_COUNT, len(values) / 2)
        is_remark = len(values) < len(layer.shapes) * (1 if class_count == 1 else 0.5)
        if is_identifier or is_remark or not is_text:
            return None
    if not is_text:
        return 2 if class_count > 1 else None
    if has_class_name:
        return 5 if class_count > 1 else 4
    return 3 if class_count > 1 else 1
