"""SAHI with its defaults, driving the stand-in for stock YOLOv5, in the peers' own environment."""

import time
from typing import Any

import numpy as np
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

from benchmarks.scenes import format_scene_score
from benchmarks.yolov5_stand_in import Yolov5StandIn
from utils.structures.instances import Instances


class SahiModel(DetectionModel):
    def load_model(self) -> None:
        self.model = Yolov5StandIn(self.model_path, self.confidence_threshold, str(self.device))

    def perform_inference(self, image: np.ndarray) -> None:
        self._original_predictions = self.model(image, self.image_size)

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list: Any = None, full_shape_list: Any = None
    ) -> None:
        shift, shape = np.ravel(shift_amount_list).tolist(), np.ravel(full_shape_list).tolist()
        self._object_prediction_list_per_image = [
            [
                ObjectPrediction(
                    bbox=box,
                    category_id=int(number),
                    category_name=str(number),
                    score=score,
                    shift_amount=shift,
                    full_shape=shape,
                )
                for *box, score, number in self._original_predictions.to_rows().clip(min=0).tolist()
            ]
        ]


def time_scene(weights: str, source: str, truth: str, conf_thres: float, device: str, size: int) -> dict[str, Any]:
    start = time.perf_counter()
    model = SahiModel(
        model_path=weights,
        image_size=size,
        confidence_threshold=conf_thres,
        device=device if device == "cpu" else f"cuda:{device}",
    )
    result = get_sliced_prediction(source, model, slice_height=size, slice_width=size, verbose=0)
    seconds = time.perf_counter() - start
    rows = [[*each.bbox.to_xyxy(), each.score.value, each.category.id] for each in result.object_prediction_list]
    return {"seconds": seconds, "note": format_scene_score(Instances.from_rows(rows), truth)}
