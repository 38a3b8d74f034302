"""The one lookup from a class as a file states it to the dataset's class id."""

from dataclasses import dataclass
from pathlib import Path

from utils.core.errors import suggest_choice
from utils.datasets.config import DatasetConfig, normalize_class_name

IGNORED_CLASS_ID = -1


@dataclass(frozen=True)
class ClassList:
    """The class names that an export's own label files index, from its classes.txt or data.yaml."""

    file: Path
    names: tuple[str, ...]
    kpt_shape: tuple[int, int] | None = None


class ClassLookup:
    """Applies `ignore:`, then `aliases:`, then `names:`, to labels of every format and to the classes of weights.

    An integer label is a zero-based index into `class_list`, or into `names:` if there is none. `ignore:` and
    `aliases:` may also give it by number, as the file writes it: counted from `first_id`.
    With `single_class`, every class that is not ignored has id 0.
    """

    def __init__(
        self, config: DatasetConfig, single_class: bool = False, class_list: ClassList | None = None, first_id: int = 0
    ) -> None:
        self.single_class = single_class
        self._names, self._class_list, self._first_id = config.names, class_list, first_id
        self._ids_by_name = {name: class_id for class_id, name in enumerate(config.names)}
        self._ids_by_key = {normalize_class_name(name): class_id for class_id, name in enumerate(config.names)}
        self._aliases = {normalize_class_name(alias): name for alias, name in config.aliases.items()}
        self._ignored_keys = set(map(normalize_class_name, config.ignore))
        self._cache: dict[str | int, int | None] = {}

    def get_class_id(self, label: str | int) -> int | None:
        """Return the id of a class name or index: IGNORED_CLASS_ID if it is ignored, and None if it is unknown."""
        if label not in self._cache:
            class_id = self._look_up_name(label) if isinstance(label, str) else self._look_up_index(label)
            self._cache[label] = 0 if self.single_class and class_id != IGNORED_CLASS_ID else class_id
        return self._cache[label]

    def has_name(self, name: str) -> bool:
        """Return whether `names:`, `aliases:` or `ignore:` has `name`."""
        return self._look_up_name(name) is not None

    def describe_unknown(self, label: str | int) -> str:
        """Return the error message for a label that has no class id."""
        names = self._class_list.names if self._class_list else self._names
        if isinstance(label, str):
            name, origin = label, ""
        elif 0 <= label < len(names):
            name, origin = names[label], f" (id {label} in {self._class_list.file})" if self._class_list else ""
        else:
            list_name = self._class_list.file if self._class_list else "names:"
            return (
                f"its class is not one of the {len(names)} that {list_name} lists: it must be "
                f"{self._first_id} to {len(names) - 1 + self._first_id}, not {str(label + self._first_id)[:20]}."
            )
        suggestion = suggest_choice(name, self._names)
        return f"the class '{name[:80]}'{origin} is not in names:, aliases: or ignore:. {suggestion}"

    def _look_up_name(self, name: str, class_id: int | None = None) -> int | None:
        """`class_id` is the name's position, where known: `names:` may hold the same name twice."""
        key = normalize_class_name(name)
        if key in self._aliases and key not in self._ignored_keys:
            name, class_id = self._aliases[key], None
            key = normalize_class_name(name)
        if key in self._ignored_keys:
            return IGNORED_CLASS_ID
        return self._ids_by_name.get(name, self._ids_by_key.get(key)) if class_id is None else class_id

    def _look_up_index(self, index: int) -> int | None:
        names = self._class_list.names if self._class_list else self._names
        code = str(index + self._first_id)
        # Where a class is itself called "3", an entry "3" under aliases: or ignore: means that class.
        if index >= 0 and (code in self._aliases or code in self._ignored_keys) and code not in names:
            return self._look_up_name(code)
        if not 0 <= index < len(names):
            return None
        is_in_position = index < len(self._names) and self._names[index] == names[index]
        return self._look_up_name(names[index], index if is_in_position else None)
