"""The interface that a label format implements, and the registry of formats."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar
from xml.etree.ElementTree import Element

from utils.core.choices import BoxType
from utils.core.registry import Registry
from utils.datasets.classes import ClassLookup
from utils.datasets.config import DatasetConfig
from utils.datasets.formats.parsing import parse_numbers
from utils.datasets.labels import Annotation, LabelIssue
from utils.datasets.path_matching import IMAGE_DIRECTORY_NAMES
from utils.io.imagery.readers import ImageReader

LOWERCASE_IMAGE_DIRECTORY_NAMES = frozenset(name.lower() for name in IMAGE_DIRECTORY_NAMES)


class LabelFormat:
    """Reads the label files of one split. A subclass sets `suffixes` and implements `read`."""

    suffixes: tuple[str, ...] = (".txt",)
    """The label files' suffixes, in lower case."""
    directory_names: tuple[str, ...] = ("labels",)
    """The names that replace `images` in an image's path to give the default path of its label file."""
    unlabeled_policy = "background"
    """The default of the YAML's `unlabelled:`: an image without labels is `background`, or one to `skip`."""
    is_per_image = False
    """Whether a file never covers more than one image."""
    first_class_id = 0
    """The id that the files give the first class."""
    uses_class_list = False
    """Whether class ids index the classes.txt or data.yaml of the export that the files came with."""
    box_type: BoxType = "horizontal"
    """The boxes that the model predicts, for a format whose files state both types. It is set before any `read`."""

    def __init__(self, config: DatasetConfig, classes: ClassLookup | None = None) -> None:
        self.config = config
        self.classes = classes or ClassLookup(config, first_id=self.first_class_id)

    def read(self, file: Path, image: ImageReader) -> Iterable[Annotation | LabelIssue] | None:
        """Return the objects that `file` states for `image`, in pixels; None if it does not cover that image."""
        raise NotImplementedError

    @classmethod
    def generate_default_paths(cls, image: Path) -> Iterator[Path]:
        """Yield the paths where the labels of `image` may be if the YAML has no `labels:`, the most likely first."""
        parts = image.parent.parts
        indices = [index for index, part in enumerate(parts) if part.lower() in LOWERCASE_IMAGE_DIRECTORY_NAMES]
        directories = []
        if indices:
            leading_parts, trailing_parts = parts[: indices[-1]], parts[indices[-1] + 1 :]
            directories = [Path(*leading_parts, name, *trailing_parts) for name in cls.directory_names]
        for directory in (*directories, image.parent):
            for suffix in (*cls.suffixes, *map(str.upper, cls.suffixes)):
                yield directory / f"{image.stem}{suffix}"

    def list_source_files(self, file: Path) -> list[Path]:
        """Return `file`, and the other files that reading it opens."""
        return [file]

    def get_image_id(self, image: Path) -> int | str:
        """Return the id that --save-json writes for `image`."""
        return int(image.stem) if image.stem.isdecimal() else image.stem

    def get_category_ids(self) -> list[int]:
        """Return the id that --save-json writes for each class."""
        return list(range(len(self.config.names)))

    def check_image_size(self, file: Path, stated_size: tuple[float, float], image: ImageReader) -> list[LabelIssue]:
        """Return an issue if the width and height that `file` states are not those of `image`. 0 means unstated."""
        if not self.config.check_size or not all(stated_size) or stated_size == image.size:
            return []
        (stated_width, stated_height), (width, height) = stated_size, image.size
        message = (
            f"it labels a {stated_width:g} x {stated_height:g} image, but {image.name} is {width} x {height}. "
            "Use the image that was labeled; or, if only the stated size is wrong, put check_size: false in the YAML."
        )
        return [LabelIssue(file, "", message)]

    def check_xml_size(
        self, file: Path, element: Element, tags: tuple[str, str], image: ImageReader
    ) -> list[LabelIssue]:
        """Do what `check_image_size` does, for the width and height in the children of `element` that have `tags`."""
        try:
            width, height = parse_numbers([(element.findtext(tag) or "").strip() or "0" for tag in tags])
        except ValueError as error:
            return [LabelIssue(file, f"<{element.tag}>", str(error))]
        return self.check_image_size(file, (width, height), image)


FormatClass = TypeVar("FormatClass", bound=type[LabelFormat])
FORMATS: Registry[type[LabelFormat]] = Registry("dataset format")


def register_format(name: str) -> Callable[[FormatClass], FormatClass]:
    """Make a LabelFormat subclass available as `format: name`."""

    def add_format(format_class: FormatClass) -> FormatClass:
        FORMATS.add_entry(name.lower(), format_class)
        return format_class

    return add_format
