"""Finding a font that can render a text."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from PIL import ImageFont

MAX_NAME_LENGTH, MAX_RUN_NAME_LENGTH = 40, 80


@cache
def _list_installed_fonts() -> list[Any]:
    try:
        from matplotlib import font_manager
    except ModuleNotFoundError:  # skyolo-onnx leaves it out, and then draws only ASCII names
        return []

    # Matplotlib lists the fonts once, and so misses one that was installed later for a script that it could not draw.
    listed_files = {font.fname for font in font_manager.fontManager.ttflist}
    for file in sorted(set(font_manager.findSystemFonts()) - listed_files):
        with suppress(OSError, RuntimeError):  # as Matplotlib skips a font that FreeType cannot scale
            font_manager.fontManager.addfont(file)
    fonts = [font for font in font_manager.fontManager.ttflist if not font.name.startswith("Last Resort")]
    return sorted(fonts, key=lambda font: (font.name != "DejaVu Sans", font.style != "normal", font.weight != 400))


@cache
def _read_code_points(file: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    return frozenset(FT2Font(file).get_charmap())


@cache
def get_font_entry(text: str) -> Any:
    """Return Matplotlib's entry for an installed font that has all of `text`'s characters, or None."""
    code_points = set(map(ord, text))
    return next((font for font in _list_installed_fonts() if code_points <= _read_code_points(font.fname)), None)


def get_drawable_names(
    names: tuple[str, ...], noun: str = "class", first_index: int = 0, max_length: int = MAX_NAME_LENGTH
) -> list[str]:
    """Return each name, truncated; or `noun` and its index where no installed font has the name's characters."""
    texts = [" ".join(name.split())[:max_length] for name in names]
    return [
        text if text.isprintable() and (text.isascii() or get_font_entry(text)) else f"{noun} {index}"
        for index, text in enumerate(texts, first_index)
    ]


def get_drawable_run_names(names: Iterable[str]) -> list[str]:
    """Like `get_drawable_names`, for the rows of a table of runs."""
    return get_drawable_names(tuple(names), "row", 1, MAX_RUN_NAME_LENGTH)


@cache
def _load_font_file(file: str | None, size: int) -> Any:
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)


def load_font(text: str, size: int) -> Any:
    """Return a Pillow font, `size` pixels high, that can render `text`."""
    entry = None if text.isascii() else get_font_entry(text)
    return _load_font_file(entry and entry.fname, size)
