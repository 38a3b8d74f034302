"""Finding the rows of two models that correspond, although rows were inserted, removed or replaced."""

from collections.abc import Mapping

import numpy as np

from models.yolo import DetectionModel

RowMap = Mapping[int, int]
"""From a row index of a network to a row index of the source model that it starts from. Row -1 is the image."""
WEIGHTS_SCORE = 4.0  # a row whose weights all fit outranks one that only has the same layer name and output shape


def align_rows(source: DetectionModel, network: DetectionModel) -> RowMap:
    """Pair the rows of `network` with those of `source`, in order, so that their total similarity is highest."""
    if network.sources == source.sources:
        return {row: row for row in range(len(network.model))}
    head_row, source_head_row = len(network.model) - 1, len(source.model) - 1
    # As for a longest common subsequence: totals[i, j] is the best total for the first i and the first j rows.
    totals = np.zeros((head_row + 1, source_head_row + 1))
    descriptions, source_descriptions = _list_parameter_shapes(network), _list_parameter_shapes(source)
    for row, source_row in np.ndindex(head_row, source_head_row):
        shapes = descriptions[row]
        similarity = (
            WEIGHTS_SCORE * len(shapes & source_descriptions[source_row]) / max(len(shapes), 1)
            + (network.spec.rows[row].layer == source.spec.rows[source_row].layer)
            + (network.shapes[row][1:] == source.shapes[source_row][1:])
        )
        totals[row + 1, source_row + 1] = max(
            totals[row, source_row] + similarity, totals[row, source_row + 1], totals[row + 1, source_row]
        )
    row_map, row, source_row = {head_row: source_head_row}, head_row, source_head_row
    while row and source_row:
        if totals[row, source_row] == totals[row - 1, source_row]:
            row -= 1
        elif totals[row, source_row] == totals[row, source_row - 1]:
            source_row -= 1
        else:
            row, source_row = row - 1, source_row - 1
            row_map[row] = source_row
    return dict(sorted(row_map.items()))


def _list_parameter_shapes(network: DetectionModel) -> list[set[tuple[str, tuple[int, ...]]]]:
    """Return the names and shapes of each row's weight matrices. Vectors fit by accident too often to count."""
    return [
        {(name, tuple(parameter.shape)) for name, parameter in module.named_parameters() if parameter.ndim > 1}
        for module in network.model
    ]


def find_feature_targets(source: DetectionModel, network: DetectionModel, row_map: RowMap) -> RowMap:
    """Return, for each row of `network` that has one, the row of `source` whose output it should reproduce.

    That is the output that its readers were trained on, which also gives an inserted row a target. Without such a
    reader, it is the row's counterpart in `row_map`. A target has the row's channel count and stride.
    """
    head_row = len(network.model) - 1
    pairs = [(row, source_row) for row, source_row in row_map.items() if row != head_row]
    for row, source_row in row_map.items():
        inputs, source_inputs = network.list_inputs(row), source.list_inputs(source_row)
        if row == head_row:  # levels correspond by stride, which the comparison of shapes below selects
            pairs += [(each, source_each) for each in inputs for source_each in source_inputs]
        elif len(inputs) == len(source_inputs):
            pairs += zip(inputs, source_inputs, strict=True)
    return {-1: -1} | {
        row: source_row
        for row, source_row in pairs
        if min(row, source_row) >= 0 and network.shapes[row][1:] == source.shapes[source_row][1:]
    }
