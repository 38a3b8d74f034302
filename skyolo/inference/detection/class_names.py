"""--data for detect.py: the class names to report in place of the weights'."""

from utils.core.errors import SkyoloError, format_list
from utils.datasets.classes import IGNORED_CLASS_ID, ClassLookup
from utils.datasets.config import load_dataset


def map_class_names(weights_names: tuple[str, ...], data: str) -> tuple[str, ...]:
    """Return a name from the dataset YAML `data` for each class id of the weights.

    Classes are matched by name if the dataset knows every one of `weights_names`, and otherwise by id.
    """
    dataset = load_dataset(data)
    lookup = ClassLookup(dataset.config)
    class_ids = [lookup.get_class_id(name) for name in weights_names]
    unknown_names = [name for name, class_id in zip(weights_names, class_ids, strict=True) if class_id is None]
    if not unknown_names:
        return tuple(
            name if class_id is None or class_id == IGNORED_CLASS_ID else dataset.names[class_id]
            for name, class_id in zip(weights_names, class_ids, strict=True)
        )
    # Renaming by id is correct only if no class that matches by name would get another's name.
    is_renaming = all(class_id in (None, IGNORED_CLASS_ID, index) for index, class_id in enumerate(class_ids))
    if len(dataset.names) != len(weights_names) or not is_renaming:
        raise SkyoloError(
            f"{data} names {len(dataset.names)} classes, but not the weights' {format_list(unknown_names)}. Map those "
            f"with aliases: in that file, or list {len(weights_names)} names in the weights' order."
        )
    return dataset.names
