"""YAML as data: bounded loading, `base:` chains and validation with messages that name the key."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from utils.core.errors import SkyoloError, format_list, suggest_choice
from utils.io.files import find_yaml, read_bytes
from utils.io.input_errors import InputFileError

MAX_YAML_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 200_000
MAX_BASES = 10

Schema = TypeVar("Schema", bound=BaseModel)


class _UniqueKeyLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _TextLoader(_UniqueKeyLoader):
    """Keeps scalars as typed, so that a class called `no` or a directory called `007` stays what it is."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def load_yaml(path: Path, as_text: bool = False) -> dict[Any, Any]:
    """A YAML file's top-level mapping. With `as_text`, scalars are left as strings for a schema to convert."""
    content = read_bytes(path, MAX_YAML_BYTES)
    try:
        _check_document_size(content, path)
        data = yaml.load(content, _TextLoader if as_text else _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if _is_tab_error(error) else ""
        raise InputFileError(path, f"invalid YAML: {error.problem}.{hint}", line) from error
    except yaml.reader.ReaderError as error:
        raise InputFileError(path, "not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, KeyError, AttributeError, OverflowError) as error:  # PyYAML converts dates and tags unguarded
        raise InputFileError(path, f"invalid YAML: {error}.") from error
    if not isinstance(data, dict):
        raise InputFileError(path, "expected YAML lines of the form 'key: value'.")
    return data


def _is_tab_error(error: yaml.MarkedYAMLError) -> bool:
    """Return whether the parser stopped at a tab character."""
    mark = error.problem_mark
    return bool(mark and mark.buffer and mark.buffer.startswith("\t", mark.pointer))


def _check_document_size(content: bytes, path: Path) -> None:
    """Measure the document as it will be once aliases are expanded, without expanding them."""
    value_count = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            anchor_sizes[event.anchor] = MAX_VALUES  # an alias inside its own anchor never ends
            open_collections.append((event.anchor, value_count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        value_count += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH or value_count > MAX_VALUES:
            raise InputFileError(path, f"past the limit of {MAX_DEPTH} levels of nesting or {MAX_VALUES:,} values.")


def load_base_chain(
    path: Path, directory: str, load: Callable[[Path], dict[Any, Any]]
) -> Iterator[tuple[Path, dict[Any, Any]]]:
    """The files that `path` builds on through `base:`, and itself, most basic first.

    A base is looked for beside the file that names it, then among those shipped under `directory`.
    """
    chain = []
    for _ in range(MAX_BASES + 1):
        data = load(path)
        chain.append((path, data))
        if (base := data.pop("base", None)) is None:
            return reversed(chain)
        sibling = path.parent / str(base)
        try:
            path = sibling if sibling.is_file() and not sibling.samefile(path) else find_yaml(str(base), directory)
        except (SkyoloError, OSError, ValueError) as error:
            raise InputFileError(path, f"base: {error}") from error
    raise SkyoloError(f"{chain[0][0]}: its base: chain is a loop, or longer than the limit of {MAX_BASES}.")


def validate_config(schema: type[Schema], data: object, source: object) -> Schema:
    """Return `data` as an instance of `schema`, or raise a SkyoloError that names `source` and the invalid keys."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # A misspelled key also makes the right one missing; the misspelling is the useful message.
        all_details = sorted(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        messages = [_describe_error(details, schema) for details in all_details]
        raise InputFileError(source, format_list(messages, 3, " ")) from error


def _describe_error(details: Any, schema: type[BaseModel]) -> str:
    """Return a sentence for one entry of pydantic's `ValidationError.errors()`."""
    key = ".".join(str(part) for part in details["loc"])
    if details["type"] == "extra_forbidden":
        suggestion = suggest_choice(key, schema.model_fields) if len(details["loc"]) == 1 else ""
        return f"unknown key '{key}'. {suggestion}"
    if details["type"] == "missing":
        return f"the key '{key}' is missing."
    if details["type"] == "value_error":
        return f"{key}: {details['ctx']['error']}" if key else str(details["ctx"]["error"])
    message = details["msg"][:1].lower() + details["msg"][1:]  # the rest may quote case-sensitive values
    return f"{key}: {message}, not {str(details['input'])[:60]!r}."


def is_similar_key(key: object, known_keys: Iterable[str]) -> bool:
    """Whether `key` is one of `known_keys`, or a likely misspelling of one."""
    return bool(difflib.get_close_matches(str(key).lower(), known_keys, 1, 0.75))
