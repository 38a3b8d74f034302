"""Reading one image's labels: find its files, parse them, look up their classes and clean their boxes."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from utils.core.choices import BoxType
from utils.core.errors import SkyoloError
from utils.datasets.class_lists import ClassListError, ClassListFinder
from utils.datasets.classes import ClassList, ClassLookup
from utils.datasets.config import SPLITS, Dataset, normalize_class_name
from utils.datasets.formats import FORMATS, LabelFormat
from utils.datasets.formats.multi_image import MultiImageFormat
from utils.datasets.label_files import LabelFinder
from utils.datasets.labels import LabelCleaner, LabelIssue, ObjectKey
from utils.datasets.path_matching import AmbiguousLabelsError
from utils.datasets.selection import ImageCatalog
from utils.io.imagery.readers import ImageReader
from utils.io.input_errors import InputFileError
from utils.structures.boxes import Boxes
from utils.structures.labels import Labels


class UnreadableLabelFileError(SkyoloError):
    """A label file of the image cannot be read. LabelReader.issues has the reason."""


def get_format_class(dataset: Dataset) -> type[LabelFormat]:
    """Return the registered format that the `format:` of `dataset` names."""
    try:
        return FORMATS[dataset.config.format.lower()]
    except SkyoloError as error:
        raise InputFileError(dataset.file, str(error)) from error


class LabelReader:
    """Reads the labels of one split, and collects its `issues`, `source_files` and each image's `ignored_regions`."""

    def __init__(
        self, catalog: ImageCatalog, split: str, single_class: bool = False, box_type: BoxType = "horizontal"
    ) -> None:
        self._catalog, self._config, self._single_class = catalog, catalog.dataset.config, single_class
        self._format_class, self._box_type = get_format_class(catalog.dataset), box_type
        self.finder = LabelFinder(catalog, split, self._format_class)
        self.label_format = self._create_format(None)
        self.issues: list[LabelIssue] = []
        self.source_files: list[Path] = []
        self.ignored_regions: dict[Path, Boxes] = {}
        self._class_lists = ClassListFinder(catalog.dataset)
        self._formats: dict[ClassList | None, LabelFormat] = {None: self.label_format}
        self._first_images: dict[Path, Path] = {}
        self._unreadable_files: set[Path] = set()

    def read_labels(self, image: Path, reader: ImageReader) -> Labels | None:
        """Return the objects of all label files of `image`, in its pixels; None if no file covers it."""
        parts, ignored_regions = [], []
        seen_keys: set[ObjectKey] = set()
        for file in self.finder.find_files(image):
            if file in self._unreadable_files:
                raise UnreadableLabelFileError
            self._record_use(file, image)
            try:
                label_format = self._get_format(file, image)
                if (annotations := label_format.read(file, reader)) is not None:
                    cleaner = LabelCleaner(self._config, label_format.classes, self._box_type)
                    labels, issues = cleaner.clean_annotations(annotations, file, reader.size, seen_keys)
                    parts.append(labels)
                    ignored_regions += cleaner.ignored_regions
                    self.issues += issues
            except AmbiguousLabelsError:
                raise  # an issue of the image; the file is valid for other images
            except SkyoloError as error:
                self._unreadable_files.add(file)
                if isinstance(error, ClassListError):
                    self.issues.append(LabelIssue.from_error(error.file, error.cause))
                else:
                    self.issues.append(LabelIssue.from_error(file, error))
                raise UnreadableLabelFileError from error
        if ignored_regions:
            self.ignored_regions[image] = Boxes(ignored_regions)
        if not parts:
            return None
        return parts[0] if len(parts) == 1 else Labels.concatenate(parts)

    def get_category_ids(self) -> list[int]:
        """Return the id that --save-json writes for each class."""
        return [0] if self._single_class else self.label_format.get_category_ids()

    def _record_use(self, file: Path, image: Path) -> None:
        if file not in self._first_images:
            self._first_images[file] = image
            self.source_files += self.label_format.list_source_files(file)
        elif self.label_format.is_per_image:  # 1.jpg and 1.png, as in YOLOv5; or two copies of one image
            location = f"like {self._first_images[file]}"
            self.issues.append(LabelIssue(image, location, "shares a label file with another image.", is_fatal=False))

    def _create_format(self, class_list: ClassList | None, uses_list_names: bool = False) -> LabelFormat:
        config = self._config
        if class_list and class_list.kpt_shape:
            config = config.model_copy(update={"kpt_shape": class_list.kpt_shape})
        names_source = class_list if uses_list_names else None
        classes = ClassLookup(config, self._single_class, names_source, self._format_class.first_class_id)
        label_format: LabelFormat
        if issubclass(self._format_class, MultiImageFormat):
            label_format = self._format_class(config, classes, self.finder.select_entry)
        else:
            label_format = self._format_class(config, classes)
        label_format.box_type = self._box_type
        return label_format

    def _get_format(self, file: Path, image: Path) -> LabelFormat:
        """Return the format that is configured with the class list of the export that `file` is from."""
        class_list = self._class_lists.find_class_list(file, image) if self.label_format.uses_class_list else None
        if class_list and class_list not in self._formats:
            self.source_files.append(class_list.file)
            list_keys, dataset_keys = (
                list(map(normalize_class_name, names)) for names in (class_list.names, self._config.names)
            )
            # A list that names: starts with changes no class id, and may predate the last classes.
            uses_list_names = list_keys != dataset_keys[: len(list_keys)] and not self._is_renamed(class_list)
            if uses_list_names and not self._single_class:
                message = "mapped an export's class ids to names: by its own class list."
                self.issues.append(LabelIssue(class_list.file, "", message, is_fatal=False))
            self._formats[class_list] = self._create_format(class_list, uses_list_names)
        return self._formats[class_list]

    def _is_renamed(self, class_list: ClassList) -> bool:
        """Return whether names: only renames the list's classes, in their order, which YOLOv5 allows.

        That needs all labels to share one list: a second export's other name at that index may be another class.
        """
        lookup, names = ClassLookup(self._config), self._config.names
        unknown_names = {name for name in class_list.names if not lookup.has_name(name)}
        return (
            bool(unknown_names)
            and len(class_list.names) == len(names)
            and all(
                name in unknown_names or lookup.get_class_id(name) == lookup.get_class_id(index)
                for index, name in enumerate(class_list.names)
            )
            and self._all_class_names == {class_list.names}
        )

    @cached_property
    def _all_class_names(self) -> set[tuple[str, ...] | None]:
        """The class lists of every split's label files; None stands for files that have none."""
        class_names = set()
        for split in SPLITS:
            with suppress(SkyoloError):  # reading that split reports it
                finder = LabelFinder(self._catalog, split, self._format_class)
                for image in self._catalog.list_available_images([split]):
                    class_lists = (self._class_lists.find_class_list(file, image) for file in finder.find_files(image))
                    class_names |= {class_list.names if class_list else None for class_list in class_lists}
        return class_names
