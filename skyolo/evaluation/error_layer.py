"""errors.gpkg: the true positives, false positives and misses of georeferenced images, on the map."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from utils.core.console import log
from utils.core.errors import SkyoloError, import_optional
from utils.datasets.samples import Sample
from utils.io.map_files import SceneObjects, build_object_layer
from utils.io.map_layers import save_geopackage_layers
from utils.io.qgis_styles import CategoryStyle
from utils.metrics.counts import Outcomes
from utils.metrics.matching import EvaluationData
from utils.structures.instances import Instances

LAYER_FILE = "errors.gpkg"
OUTCOME_COLORS = {"true positive": (0, 200, 0), "false positive": (255, 0, 0), "miss": (255, 200, 0)}


def save_error_layer(
    directory: Path, samples: Sequence[Sample], data: EvaluationData, outcomes: Outcomes, class_names: Sequence[str]
) -> None:
    """Write the `outcomes` of the georeferenced `samples`, of which there must be one, to `directory`."""
    detection_indices = np.concatenate([outcomes.true_positives, outcomes.false_positives])
    misses = data.labels[outcomes.missed_labels].to_instances()
    objects = Instances.concatenate(
        [data.detections[detection_indices], replace(misses, scores=misses.scores * np.nan)]
    )
    outcome_names = np.repeat(np.array(list(OUTCOME_COLORS), object), list(map(len, outcomes)))
    image_indices = np.concatenate(
        [data.detection_image_indices[detection_indices], data.label_image_indices[outcomes.missed_labels]]
    )
    order = image_indices.argsort(kind="stable")
    rows_by_sample = np.split(order, image_indices[order].searchsorted(np.arange(1, len(samples))))
    scenes = [
        SceneObjects(
            objects[rows],
            sample.local_georeference,
            {"outcome": outcome_names[rows], "image": np.full(len(rows), sample.path.name, object)},
        )
        for sample, rows in zip(samples, rows_by_sample, strict=True)
        if sample.georeference
    ]
    try:  # the scores do not need the layer, so they are written without it
        import_optional("pyogrio", "gis")
        layer = build_object_layer("errors", scenes, class_names, CategoryStyle("outcome", OUTCOME_COLORS))
    except SkyoloError as error:
        log.warning(f"{LAYER_FILE} is not written. {error}")
        return
    save_geopackage_layers(directory / LAYER_FILE, [layer])
