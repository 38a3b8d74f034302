"""The keys with which a model YAML edits the rows of its `base:`. Their row numbers are always the base's."""

from typing import Any

from utils.core.errors import SkyoloError

Row = list[Any]
"""[source, repeats, layer, arguments], as the YAML has it. `ModelSpec` validates it afterwards."""

EXAMPLE = "'9: [-1, 1, SE, []]'"


def edit_rows(backbone: list[Row], head: list[Row], replacements: Any, insertions: Any) -> dict[str, list[Row]]:
    """Return the `backbone` and the `head` after the edits, with every source renumbered.

    Args:
        replacements: The value of `layers:`, a row for each row number.
        insertions: The value of `insert_after:`, a row or a list of rows for each row number. The rows that read that
            row read the last inserted one instead.
    """
    rows = backbone + head
    _check_row_numbers("layers", replacements, len(rows))
    _check_row_numbers("insert_after", insertions, len(rows) - 1)  # the head stays last
    edited_rows: list[Row] = []
    new_indices: dict[int, int] = {}  # from a base row to the row that now gives its output
    backbone_length = 0
    for index, base_row in enumerate(rows):
        edited_rows.append(_renumber_sources(replacements.get(index, base_row), new_indices, index, len(edited_rows)))
        new_indices[index] = len(edited_rows) - 1
        edited_rows += [_renumber_sources(row, new_indices) for row in _list_rows(insertions.get(index, []))]
        new_indices[index] = len(edited_rows) - 1
        if index < len(backbone):
            backbone_length = len(edited_rows)
    return {"backbone": edited_rows[:backbone_length], "head": edited_rows[backbone_length:]}


def _check_row_numbers(key: str, edits: Any, row_count: int) -> None:
    if not isinstance(edits, dict):
        raise SkyoloError(f"{key}: should map row numbers to rows, such as {EXAMPLE}.")
    for index in edits:
        if type(index) is not int or index not in range(row_count):
            raise SkyoloError(f"{key}: there is no row {index} that it can take; those are 0 to {row_count - 1}.")


def _list_rows(value: Any) -> list[Any]:
    """Return a list of rows as it is, and anything else as one row. Only a row has values that are not lists."""
    return value if isinstance(value, list) and all(isinstance(row, list) for row in value) else [value]


def _renumber_sources(row: Any, new_indices: dict[int, int], old_index: int | None = None, new_index: int = 0) -> Any:
    """Return `row`, which moves from `old_index` to `new_index`, with sources that give the same outputs as before.

    An inserted row has no `old_index`, and keeps its relative sources.
    """

    def renumber_source(source: Any) -> Any:
        if isinstance(source, list):
            return [renumber_source(each) for each in source]
        if not isinstance(source, int):
            return source
        if source >= 0:
            if source not in new_indices:
                raise SkyoloError(f"the row {str(row)[:80]}: its source {source} is not an earlier row of the base.")
            return new_indices[source]
        if old_index is None:
            return source
        return new_indices.get(old_index + source, old_index + source) - new_index  # below row 0 is the image

    return [renumber_source(row[0]), *row[1:]] if isinstance(row, list) and row else row
