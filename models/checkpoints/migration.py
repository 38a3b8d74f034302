"""Rewrites the model spec of a version 1 checkpoint, so that it builds the same network today."""

from typing import Any

from models.layers.upsample import KERNEL_SIZES
from models.spec import LayerSpec, ModelSpec

# In version 1, the first argument of these layers was always this parameter, and never a channel count.
FIRST_PARAMETERS = {"SE": "reduction", "CA": "reduction", "ECA": "kernel", "EMA": "groups", "LDWEMA": "groups"}


def migrate_v1_spec(spec: ModelSpec) -> ModelSpec:
    """Return the spec that builds the model that `spec` built in version 1."""
    return keep_output_width_unscaled(spec).with_values(
        backbone=[_name_first_argument(row) for row in spec.backbone],
        head=[_name_first_argument(row) for row in spec.head],
    )


def keep_output_width_unscaled(spec: ModelSpec) -> ModelSpec:
    """YOLOv5 and version 1 do not scale a width that equals the head's output width, anchors x (classes + 5)."""
    if not spec.anchors:
        return spec
    anchor_count = spec.anchors if isinstance(spec.anchors, int) else len(spec.anchors[0]) // 2
    output_width = anchor_count * (spec.nc + 5)
    is_affected = any(row.arguments[:1] == [output_width] for row in spec.rows)
    return spec.with_values(unscaled_width=output_width) if is_affected else spec


def _name_first_argument(row: LayerSpec) -> LayerSpec:
    first: Any = row.arguments[0] if row.arguments else None
    name = "compressed" if row.layer == "CARAFE" and first in KERNEL_SIZES else FIRST_PARAMETERS.get(row.layer)
    if not name or not isinstance(first, int):
        return row
    return row._replace(arguments=[{name: first}, *row.arguments[1:]])
