"""The error that users see, and helpers that format its messages."""

import difflib
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class SkyoloError(Exception):
    """An error that the user can fix. The command line prints its message with no traceback."""


def suggest_choice(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice most similar to `word`, or lists `choices` if none is similar."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if matches := difflib.get_close_matches(str(word).lower()[:100], by_lowercase, n=1):
        return f"Did you mean '{by_lowercase[matches[0]]}'?"
    return f"Choose from: {format_list(by_lowercase.values(), 40)}."


def format_list(items: Iterable[object], max_count: int = 5, separator: str = ", ") -> str:
    """Join the first `max_count` of `items` with `separator`, and state how many are left out."""
    texts = [str(item) for item in items]
    rest = f"{separator}and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return separator.join(texts[:max_count]) + rest


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if it has no message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        project = "." if importlib.util.find_spec("torch") else "./packages/skyolo-onnx"
        raise SkyoloError(
            f'This needs the package {error.name}. In the skyolo checkout, run: pip install "{project}[{extra}]"'
        ) from error


@contextmanager
def report_missing_package() -> Iterator[None]:
    """Turn a failed import in the block, of a package that skyolo-onnx leaves out, into a SkyoloError."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package in ("matplotlib", "pandas", "scipy"):
            raise SkyoloError(f"This needs the package {package}. Run: pip install {package}") from error
        if package != "torch":
            raise
        raise SkyoloError(
            "This needs PyTorch, which is not installed. Without it, skyolo only runs exports: give an .onnx file as "
            "--weights. For checkpoints, training and exporting, run in the skyolo checkout: pip install ."
        ) from error
