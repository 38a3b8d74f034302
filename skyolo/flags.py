"""Typed options that serve as both keyword arguments and command-line flags."""

import argparse
import dataclasses
import errno
import os
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from utils.core.errors import SkyoloError, suggest_choice

PATH_FLAGS = (
    "aoi",
    "cfg",
    "data",
    "data_root",
    "dataset",
    "hyp",
    "labeled_area",
    "labels",
    "plugin",
    "project",
    "resume",
    "runs",
    "source",
    "teacher",
    "val_area",
    "weights",
    "zones",
)
METAVARS = {int: "N", float: "X"}


@dataclasses.dataclass(frozen=True)
class Flag:
    """How an option is parsed, validated and described."""

    help: str
    aliases: tuple[str, ...] = ()
    limits: tuple[float, float] | None = None
    """The minimum and the maximum, inclusive."""
    choices: tuple[object, ...] | None = None
    const: object = None
    """The value when the flag is given without one."""
    is_yolov5_flag: bool = True
    """YOLOv5 has it, so its abbreviations must keep working."""
    positional_name: str | None = None
    """If set, the option is a sequence that takes the arguments that follow no flag, and has this name in --help."""


def define_flag(default: Any, help: str, **kwargs: Any) -> Any:
    """Return the dataclass field of an option. `kwargs` are fields of `Flag`."""
    return dataclasses.field(default=default, metadata={"flag": Flag(help, **kwargs)})


def define_skyolo_flag(default: Any, help: str, **kwargs: Any) -> Any:
    """Like `define_flag`, for a flag that YOLOv5 lacks. It never makes a YOLOv5 abbreviation ambiguous."""
    return define_flag(default, help, is_yolov5_flag=False, **kwargs)


def format_flag_name(name: str) -> str:
    """Return the flag of the option `name`: `--batch-size` for `batch_size`."""
    return f"--{name.replace('_', '-')}"


def _parse_annotation(annotation: Any) -> tuple[type, bool]:
    """Return an option's scalar type, and whether it takes a sequence of those."""
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):  # X | None, or X | Literal[...]
        annotation = typing.get_args(annotation)[0]
    if typing.get_origin(annotation) is tuple:
        return typing.get_args(annotation)[0], True
    return annotation, False


def _list_keywords(annotation: Any) -> list[str]:
    """Return the words that an option takes in place of a number: `best` for `float | Literal["best"]`."""
    literals = [member for member in typing.get_args(annotation) if typing.get_origin(member) is typing.Literal]
    return [keyword for literal in literals for keyword in typing.get_args(literal)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Immutable, validated options. A subclass checks combinations of its fields in `__post_init__`."""

    unsupported_flags: ClassVar[Mapping[str, str]] = {}
    """YOLOv5's flags that skyolo does not have, each with what to do instead."""

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Build the options from `values` by field name. An unknown or unsupported name raises SkyoloError."""
        field_names = [field.name for field in dataclasses.fields(cls)]
        for name in values:
            if advice := cls.unsupported_flags.get(format_flag_name(name)) or cls.unsupported_flags.get(f"--{name}"):
                raise SkyoloError(f"{format_flag_name(name)} is not supported. {advice}")
            if name not in field_names:
                raise SkyoloError(f"Unknown option '{name}'. {suggest_choice(name, field_names)}")
        return cls(**values)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _convert_field(field, getattr(self, field.name)))

    def to_dict(self) -> dict[str, Any]:
        """Return the values by field name, with lists in place of tuples, as YAML and JSON store them."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}


def _convert_field(field: dataclasses.Field[Any], value: Any) -> Any:
    """Return `value` in the field's type. None selects the default, and a scalar may stand for a sequence of one."""
    if value is None:
        return field.default
    _, is_sequence = _parse_annotation(field.type)
    if not is_sequence:
        return _convert_scalar(field, value)
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(_convert_scalar(field, item) for item in items)


def _convert_scalar(field: dataclasses.Field[Any], value: Any) -> Any:
    scalar_type, _ = _parse_annotation(field.type)
    flag: Flag = field.metadata["flag"]
    name = format_flag_name(field.name)
    if flag.const is not None and isinstance(value, bool):  # resume=True means --resume
        return flag.const if value else field.default
    keywords = _list_keywords(field.type)
    if isinstance(value, str) and value in keywords:
        return value
    try:
        converted = os.fspath(value) if isinstance(value, os.PathLike) else scalar_type(value)
        if scalar_type in (int, bool) and converted != value:  # int(1.5) and bool("no") lose information
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        expected = " or ".join([f"a value of type {scalar_type.__name__}", *keywords])
        raise SkyoloError(f"{name} takes {expected}, not {value!r}.") from None
    if flag.limits and not flag.limits[0] <= converted <= flag.limits[1]:
        raise SkyoloError(f"{name} must be from {flag.limits[0]:,} to {flag.limits[1]:,}, not {value}.")
    if flag.choices and converted not in flag.choices:
        raise SkyoloError(f"{name} cannot be '{value}'. {suggest_choice(value, map(str, flag.choices))}")
    if field.name in PATH_FLAGS:
        _validate_path(name, converted)
    return converted


def _validate_path(flag_name: str, text: str) -> None:
    """Refuse the paths on which pathlib raises RuntimeError or ValueError. A path need not exist."""
    try:
        Path(text).expanduser().stat()
    except RuntimeError:
        raise SkyoloError(
            f"{flag_name} {text}: cannot expand '{Path(text).parts[0]}' to a home directory. Give an absolute path."
        ) from None
    except ValueError as error:
        raise SkyoloError(f"{flag_name} {text!r}: not a valid path: {error}.") from None
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise SkyoloError(f"{flag_name} {text}: its symbolic links form a loop.") from None


def parse_flags(options_class: type[Options], program: str, arguments: Sequence[str]) -> dict[str, Any]:
    """Return the values that `arguments` set, by field name, without defaults. `program` is the name in --help."""
    fields = dataclasses.fields(options_class)
    parser = argparse.ArgumentParser(
        prog=program,
        usage=f"{program} [options]",
        description=options_class.__doc__,
        argument_default=argparse.SUPPRESS,
    )
    declared_names = vars(options_class)["__annotations__"]
    for field in sorted(fields, key=lambda field: field.name not in declared_names):  # --help lists inherited ones last
        _add_argument(parser, field)
    flag_names = [name for field in fields for name in _list_flag_names(field)]
    expanded = [_expand_abbreviation(argument, options_class, flag_names) for argument in arguments]
    values, unknown = parser.parse_known_args(expanded)
    if unknown and not unknown[0].startswith("-"):
        raise SkyoloError(
            f"Unexpected argument '{unknown[0]}'. Each value follows its flag, as in --data my.yaml; a switch takes "
            "no value; and a glob or a path with spaces needs quotes."
        )
    if unknown:
        raise SkyoloError(f"Unknown argument {unknown[0]}. {suggest_choice(unknown[0].partition('=')[0], flag_names)}")
    return vars(values)


def _list_flag_names(field: dataclasses.Field[Any]) -> list[str]:
    return [format_flag_name(field.name), *field.metadata["flag"].aliases]


def _add_argument(parser: argparse.ArgumentParser, field: dataclasses.Field[Any]) -> None:
    flag: Flag = field.metadata["flag"]
    scalar_type, is_sequence = _parse_annotation(field.type)
    if flag.positional_name:
        parser.usage = f"{parser.prog} {flag.positional_name}... [options]"
        parser.add_argument(field.name, nargs="*", metavar=flag.positional_name, help=flag.help)
        return
    help_text = flag.help
    kwargs: dict[str, Any] = {"action": "store_true"}
    if scalar_type is not bool:
        metavar = "|".join(map(str, flag.choices)) if flag.choices else METAVARS.get(scalar_type, "TEXT")
        kwargs = {"type": scalar_type, "metavar": metavar}
        if keywords := _list_keywords(field.type):
            kwargs = {"type": partial(_convert_scalar, field), "metavar": "|".join([metavar, *keywords])}
        if is_sequence:
            kwargs["nargs"] = "+"
        elif flag.const is not None:
            kwargs |= {"nargs": "?", "const": flag.const}
        default: Any = field.default
        if default not in (None, "", ()):
            help_text += f" (default: {' '.join(map(str, default)) if is_sequence else default})"
    parser.add_argument(*_list_flag_names(field), help=help_text.replace("%", "%%"), **kwargs)


def _expand_abbreviation(argument: str, options_class: type[Options], flag_names: Collection[str]) -> str:
    """Spell out a prefix that is unambiguous in YOLOv5, even if one of skyolo's additional flags shares it."""
    prefix, separator, value = argument.partition("=")
    if not prefix.startswith("--") or prefix in flag_names:
        return argument
    unsupported_flags = options_class.unsupported_flags
    matches = {name for name in unsupported_flags if name.startswith(prefix)}
    for field in dataclasses.fields(options_class):
        if field.metadata["flag"].is_yolov5_flag and any(name.startswith(prefix) for name in _list_flag_names(field)):
            matches.add(format_flag_name(field.name))
    if prefix not in unsupported_flags and len(matches) != 1:
        return argument
    flag_name = prefix if prefix in unsupported_flags else matches.pop()
    if flag_name in unsupported_flags:
        raise SkyoloError(f"{flag_name} is not supported. {unsupported_flags[flag_name]}")
    return flag_name + separator + value
