"""The layers and heads that a model YAML may name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from utils.core.registry import Registry

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])


@dataclass(frozen=True)
class LayerType:
    """A registered layer or head. `register_layer` describes the fields."""

    build: Callable[..., nn.Module]
    has_width: bool
    takes: tuple[str, ...]
    is_replaceable: bool = False


LAYERS: Registry[LayerType] = Registry("layer")


def register_layer(
    name: str | None = None, *, has_width: bool = True, takes: tuple[str, ...] = ()
) -> Callable[[Factory], Factory]:
    """Make a module class, or a function that returns a module, available to model YAMLs.

    It is called with the input's channel count (a list of them if the row has several sources), then the row's
    arguments.

    Args:
        name: What YAMLs call it; by default its own name.
        has_width: Its first argument is an output width, which `width_multiple` scales.
        takes: Keywords that the parser supplies. `repeats`: the row's count, where otherwise copies of the layer are
            chained. `strides`: the stride of each input. `scale_width`: the function that scales a width.
            `box_type`: horizontal or oriented, for a head that can predict both.
    """

    def register_factory(factory: Factory) -> Factory:
        layer_name = name or factory.__name__
        if layer_name in LAYERS.entries and LAYERS[layer_name].is_replaceable:
            del LAYERS.entries[layer_name]
        LAYERS.add_entry(layer_name, LayerType(factory, has_width, takes))
        return factory

    if callable(name):  # used bare, as @register_layer
        factory, name = name, None
        return register_factory(factory)
    return register_factory


def register_replaceable_layer(*, has_width: bool = True, takes: tuple[str, ...] = ()) -> Callable[[Factory], Factory]:
    """`register_layer` for a built-in layer whose name users' plugins already register. The plugin's layer wins."""

    def register_factory(factory: Factory) -> Factory:
        LAYERS.add_entry(factory.__name__, LayerType(factory, has_width, takes, is_replaceable=True))
        return factory

    return register_factory
