"""val.py, from its flags to its files."""

import csv
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from models.checkpoints.checkpoint import load_checkpoint
from skyolo import Detector, validate
from skyolo.evaluation import job as validation
from skyolo.inference.detection import job as detection
from skyolo.training import scoring
from skyolo.training.distributed import DistributedContext
from tests.helpers import BlobBackend, draw_boxes, make_detections, make_labels, read_directory, write_file
from utils.core.errors import SkyoloError
from utils.datasets.split import Sample
from utils.io.result_files import format_yolo_rows

RUN_DIRECTORY = Path("runs/val/exp")
DENSE_BOXES = [[x, y, x + 6, y + 6] for x in range(0, 500, 10) for y in range(0, 300, 10)]


def write_blob_dataset(size, boxes, name="P0001.png"):
    write_file(f"set/images/{name}", draw_boxes(size, boxes))
    write_file(f"set/labels/{Path(name).stem}.txt", format_yolo_rows(make_detections(boxes), size, False))
    return write_file("set/d.yaml", "val: images\nnames: [red, green, blue]")


def test_a_run_scores_and_writes(cli, data, weights):
    printed = cli("val", "--data", data, "--weights", weights, "--save-txt", "--save-conf", "--save-json")
    metrics = json.loads((RUN_DIRECTORY / "metrics.json").read_text())
    assert metrics["protocol"] == "coco" and metrics["map50"] > 0.85 and metrics["map50"] > metrics["map50_95"] > 0.4
    label_count = sum(len(file.read_text().splitlines()) for file in data.parent.glob("labels/val/*"))
    assert metrics["instances"] == sum(values["instances"] for values in metrics["classes"].values()) == label_count
    assert "storage tank" in printed and "ms an image" in printed
    assert {"F1_curve.png", "confusion_matrix.png", "val_batch0_labels.jpg"} <= read_directory(RUN_DIRECTORY).keys()
    class_id, x, y, w, h, confidence = np.loadtxt(RUN_DIRECTORY / "labels/val0000.txt", ndmin=2)[0]
    first = json.loads((RUN_DIRECTORY / "tiny_predictions.json").read_text())[0]
    assert (first["image_id"], first["category_id"]) == ("val0000", class_id)
    assert first["score"] == pytest.approx(confidence, abs=1e-5)
    assert first["bbox"] == pytest.approx(np.array([x - w / 2, y - h / 2, w, h]) * 128, abs=0.01)


def test_speed_study_and_one_class(cli, data, weights, monkeypatch):
    monkeypatch.setattr(validation, "STUDY_SIZES", (32, 128))
    cli("val", "--data", data, "--weights", weights, "--task", "study")
    small, trained = csv.DictReader((RUN_DIRECTORY / "study.csv").read_text().splitlines())
    assert float(trained["map50"]) > float(small["map50"]) + 0.3
    metrics = validate(data=data, weights=weights, task="speed", single_cls=True)
    assert list(metrics.classes) == ["item"] and metrics.milliseconds["total"] > 0


def test_classes_match_by_name(dataset_copy, weights):
    expected = validate(data=dataset_copy, weights=weights, noplots=True)
    for file in dataset_copy.parent.glob("labels/val/*"):
        write_file(file, "".join(f"{2 - int(line[0])}{line[1:]}\n" for line in file.read_text().splitlines()))
    write_file(dataset_copy, "val: images/val\nnames: [Truck, storage_tank, aircraft]")
    assert validate(data=dataset_copy, weights=weights, noplots=True).map50_95 == pytest.approx(expected.map50_95)
    write_file(dataset_copy, "val: images/val\nnames: [lorry, storage_tank, aircraft]")
    with pytest.raises(SkyoloError, match="classes truck are not in"):
        validate(data=dataset_copy, weights=weights)


def test_no_box_is_capped_and_sizes_need_no_json(cli, monkeypatch):
    data = write_blob_dataset((512, 512), DENSE_BOXES)
    for job in (validation, detection):
        monkeypatch.setattr(job, "load_backend", lambda _: BlobBackend(imgsz=512))
    metrics = validate(data=data, noplots=True)
    assert (metrics.instances, metrics.recall) == (1500, 1)
    assert metrics.map_by_size == {"small": 1, "medium": None, "large": None}
    assert "1500 red" in cli("detect", "--source", "set/images")
    assert "300 red" in cli("detect", "--source", "set/images", "--max-det", 300)


def test_no_box_is_capped_in_the_validation_after_an_epoch(monkeypatch, weights):
    write_blob_dataset((512, 512), DENSE_BOXES)
    backend = BlobBackend(imgsz=512)
    monkeypatch.setattr(
        scoring._ScoringPipeline,
        "detect_batch",
        lambda self, tiles, pixels, _: backend.detect_objects(pixels, self.postprocessor),
    )
    epoch_scores = scoring.score_epoch(
        load_checkpoint(weights).build_model(),
        backend.info,
        criterion=SimpleNamespace(term_names=()),
        samples=[Sample(Path("set/images/P0001.png"), (512, 512), make_labels(DENSE_BOXES))],
        workers=0,
        distributed=DistributedContext(torch.device("cpu")),
    )
    assert epoch_scores.scores.map50 == 1


def test_a_huge_image_is_scored(monkeypatch):
    monkeypatch.setattr(validation, "load_backend", lambda _: BlobBackend())
    write_file("set/labels/big.txt", f"0 {13_010 / 14_000} {13_510 / 14_000} {20 / 14_000} {20 / 14_000}")
    data = write_file("set/d.yaml", "val: images\nnames: [red, green, blue]")
    write_file("set/images/big.jpg", np.pad(np.full((20, 20), 255, np.uint8), ((13_500, 480), (13_000, 980))))
    assert validate(data=data, noplots=True).classes["red"]["map50"] == 1


def test_task2_files_for_an_unlabeled_split(cli, dataset_copy, weights):
    image = write_file(
        dataset_copy.parent / "test/images/P0006.jpg", (dataset_copy.parent / "images/val/val0000.jpg").read_bytes()
    )
    write_file(dataset_copy, dataset_copy.read_text() + "test: test/images")
    flags = ("val", "--data", dataset_copy, "--weights", weights, "--task", "test", "--conf", 0.25, "--iou", 0.45)
    assert "found no yolo labels" in cli(*flags, status=1)
    cli(*flags, "--save-dota")
    (result,) = Detector(weights)(image)
    rows = [line.split() for line in (RUN_DIRECTORY / f"dota/Task2_{result.names[0]}.txt").read_text().splitlines()]
    assert rows[0][0] == "P0006" and list(map(float, rows[0][1:])) == pytest.approx(
        [result.scores[0], *result.boxes[0]], abs=0.01
    )
    assert len(list((RUN_DIRECTORY / "dota").iterdir())) == 3


def test_a_split_of_backgrounds_has_null_scores_and_counts_false_positives(cli, monkeypatch):
    monkeypatch.setattr(validation, "load_backend", lambda _: BlobBackend())
    data = write_blob_dataset((256, 256), [[10, 10, 30, 30], [100, 100, 130, 130]])
    write_file("set/labels/P0001.txt", "")
    printed = cli("val", "--data", data, "--protocol", "voc07")
    metrics = json.loads((RUN_DIRECTORY / "metrics.json").read_text())
    for values in (metrics, metrics["coco"], metrics["classes"]["red"]):
        assert [values[key] for key in ("precision", "recall", "map50", "map50_95")] == [None] * 4
        assert values["false_positives"] == 2
    assert "2 false positives at confidence over 0.25: red 2" in printed and "0.000" not in printed
