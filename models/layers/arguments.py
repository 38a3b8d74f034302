"""Row arguments that are written with their parameter's name."""

from typing import Any

from utils.core.errors import SkyoloError


def read_named_argument(argument: Any, parameter: str) -> Any:
    """Return the value of `argument`, which a row gives either bare or as {parameter: value}."""
    if not isinstance(argument, dict):
        return argument
    if list(argument) != [parameter]:
        raise SkyoloError(f"its first argument is '{parameter}', got {argument}.")
    return argument[parameter]
