"""A table of named implementations that a decorator fills."""

from typing import Generic, TypeVar

from utils.core.errors import SkyoloError, suggest_choice

Entry = TypeVar("Entry")


class Registry(Generic[Entry]):
    """Implementations by name. `entry_type`, such as "layer", is what error messages call them."""

    def __init__(self, entry_type: str) -> None:
        self.entry_type = entry_type
        self.entries: dict[str, Entry] = {}

    def add_entry(self, name: str, entry: Entry) -> None:
        """Register `entry` as `name`. A duplicate name raises SkyoloError."""
        if name in self.entries:
            raise SkyoloError(f"A {self.entry_type} named '{name}' is already registered. Choose another name.")
        self.entries[name] = entry

    def __getitem__(self, name: str) -> Entry:
        if name not in self.entries:
            raise SkyoloError(
                f"unknown {self.entry_type} '{name}'. {suggest_choice(name, self.entries)} "
                "If it is your own, load the file that registers it with --plugin."
            )
        return self.entries[name]
