"""Styles for polygon layers, in QGIS's QML format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from utils.io.tables import make_printable

Color = tuple[int, int, int]
"""Red, green and blue, from 0 to 255."""

QGIS_VERSION = "3.22.0"  # the oldest release whose syntax the styles use
OTHER_COLOR = (255, 255, 255)
OUTLINE_MILLIMETERS = 0.5


@dataclass(frozen=True)
class CategoryStyle:
    """An outline for each feature, whose color depends on the text in `field`. The imagery stays visible."""

    field: str = ""
    colors: Mapping[str, Color] | None = None
    """By the field's value. A feature with any other value, or with none, has `other_color`."""
    other_color: Color = OTHER_COLOR

    def format_qml(self) -> str:
        """Return the style as a QML document."""
        root = Element("qgis", version=QGIS_VERSION, styleCategories="Symbology|Forms")
        if not self.colors:
            _add_symbol(
                SubElement(SubElement(root, "renderer-v2", type="singleSymbol"), "symbols"), 0, self.other_color
            )
            return tostring(root, "unicode")
        renderer = SubElement(root, "renderer-v2", type="categorizedSymbol", attr=self.field)
        categories, symbols = SubElement(renderer, "categories"), SubElement(renderer, "symbols")
        # QGIS gives the category with an empty value to all values that no other category has.
        for index, (value, color) in enumerate([*self.colors.items(), ("", self.other_color)]):
            text = make_printable(value)  # XML cannot hold control characters
            SubElement(categories, "category", value=text, label=text or "other", symbol=str(index), render="true")
            _add_symbol(symbols, index, color)
        # The attribute form offers the values that the layer already has, and accepts a new one.
        field = SubElement(SubElement(root, "fieldConfiguration"), "field", name=self.field)
        config = SubElement(SubElement(field, "editWidget", type="UniqueValues"), "config")
        _add_options(config, "bool", {"Editable": "true"})
        return tostring(root, "unicode")


@dataclass(frozen=True)
class GraduatedStyle:
    """A translucent fill for each feature, whose color depends on the number in `field`."""

    field: str
    breaks: Sequence[float]
    """The increasing bounds of the ranges."""
    colors: Sequence[Color]
    """One for each range."""

    def format_qml(self) -> str:
        """Return the style as a QML document."""
        root = Element("qgis", version=QGIS_VERSION, styleCategories="Symbology")
        renderer = SubElement(root, "renderer-v2", type="graduatedSymbol", attr=self.field)
        ranges, symbols = SubElement(renderer, "ranges"), SubElement(renderer, "symbols")
        for index, (lower, upper, color) in enumerate(zip(self.breaks, self.breaks[1:], self.colors, strict=False)):
            label = f"{lower:,.6g} - {upper:,.6g}"
            SubElement(
                ranges, "range", lower=str(lower), upper=str(upper), label=label, symbol=str(index), render="true"
            )
            _add_symbol(symbols, index, color, fill_opacity=110)
        return tostring(root, "unicode")


def _add_symbol(symbols: Element, index: int, color: Color, fill_opacity: int = 0) -> None:
    """Append a polygon symbol. `fill_opacity` is from 0 to 255."""
    rgb = ",".join(map(str, color))
    symbol = SubElement(symbols, "symbol", type="fill", name=str(index), alpha="1")
    options = {
        "color": f"{rgb},{fill_opacity}",
        "style": "solid",
        "outline_color": f"{rgb},255",
        "outline_width": str(OUTLINE_MILLIMETERS),
        "outline_width_unit": "MM",
    }
    _add_options(SubElement(symbol, "layer", {"class": "SimpleFill", "enabled": "1"}), "QString", options)


def _add_options(parent: Element, value_type: str, values: Mapping[str, str]) -> None:
    options = SubElement(parent, "Option", type="Map")
    for name, value in values.items():
        SubElement(options, "Option", type=value_type, name=name, value=value)
