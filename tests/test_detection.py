import csv
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from models.checkpoints.checkpoint import load_checkpoint
from skyolo import Detector, SkyoloError
from skyolo.inference.detection.outputs import OutputWriter
from skyolo.synthetic import generate_overhead_image
from tests.helpers import ROOT, compute_naive_iou, read_directory, run_python, write_file
from utils.core.runtime import prefetch_map
from utils.io.files import create_run_directory
from utils.visualization.fonts import get_drawable_names

RUN = Path("runs/detect/exp")


def make_image(seed, size=128):
    return generate_overhead_image(np.random.default_rng(seed), size)[0]


def test_the_version_1_checkpoint_finds_the_objects(weights):
    pixels, objects = generate_overhead_image(np.random.default_rng(3), 400)
    for options in ({}, {"augment": True}):
        (result,) = Detector(weights, **options)(pixels)
        hits = [
            any(compute_naive_iou(expected_box, box) > 0.5 for box in result.boxes[result.classes == class_id])
            for expected_box, class_id in zip(objects.boxes.array, objects.class_ids, strict=True)
        ]
        assert np.mean(hits) > 0.85 and len(result) < 1.3 * len(objects)


def test_every_type_of_source_gives_the_same_result(weights):
    pixels, detector = make_image(0), Detector(weights)
    path = write_file("in/a.png", pixels)
    sources = [
        path,
        str(path),
        "in",
        "in/*.png",
        write_file("list.txt", "in/a.png\n"),
        Image.open(path),
        pixels.transpose(2, 0, 1),
    ]
    expected, *results = detector([pixels, *sources])
    assert len(expected) and len(results) == len(sources) and detector([]) == []
    for result in results:
        np.testing.assert_array_equal(result.detections, expected.detections)
    assert set(Detector(weights, classes=expected.classes[0].item())(pixels)[0].names) == {expected.names[0]}
    with pytest.raises(SkyoloError, match="the input itself"):
        results[0].save(path)
    with pytest.raises(SkyoloError, match="image0 is int"):
        detector(3)


def test_batches_and_streams_change_no_box(weights, monkeypatch):
    images = [make_image(seed)[: 128 - 40 * (seed % 3)] for seed in range(40)]
    expected = Detector(weights, batch_size=1, workers=0)(images)
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    for single, batched in zip(expected, Detector(weights, batch_size=32)(images), strict=True):
        np.testing.assert_allclose(single.detections, batched.detections, atol=1e-3)


def test_prefetching_is_bounded():
    consumed = []
    results = prefetch_map(abs, (consumed.append(index) or index for index in range(1000)), threads=2)
    assert [next(results) for _ in range(10)] == list(range(10)) and len(consumed) < 20


def test_written_files_match_the_detector_result(cli, weights):
    (result,) = Detector(weights)(write_file("in/a.png", make_image(0)))
    cli(
        "detect",
        "--weights",
        weights,
        "--source",
        "in",
        "--save-txt",
        "--save-conf",
        "--save-format",
        1,
        "--save-csv",
        "--save-crop",
    )
    rows = np.loadtxt(RUN / "labels/a.txt", ndmin=2)
    np.testing.assert_allclose(rows, np.column_stack([result.classes, result.boxes / 128, result.scores]), atol=1e-5)
    first = next(csv.DictReader((RUN / "predictions.csv").read_text().splitlines()))
    assert (first["Image Name"], first["Prediction"], float(first["xmax"])) == (
        "a.png",
        result.names[0],
        round(result.boxes[0, 2], 2),
    )
    assert len(list(RUN.glob("crops/*/*.jpg"))) == len(result)
    np.testing.assert_array_equal(np.asarray(Image.open(RUN / "a.png")), result.draw_image())
    assert (result.draw_image() != make_image(0)).any()


def test_each_input_gets_its_own_outputs(cli, weights):
    for seed, name in enumerate(["a.jpg", "a.tif", "x/1.jpg", "y/1.jpg"]):
        write_file(f"in/{name}", make_image(seed))
    write_file("in/empty.png", np.full((128, 128, 3), 90, np.uint8))
    flags = ("detect", "--weights", weights, "--source", "in", "--save-txt", "--save-csv", "--save-crop", "--exist-ok")
    cli(*flags)
    first, labels = read_directory(RUN), read_directory(RUN / "labels")
    assert set(labels) == {"a_jpg.txt", "a_tif.txt", "x/1.txt", "y/1.txt", "empty.txt"}
    assert len(set(labels.values())) == 5 and labels["empty.txt"] == b""
    cli(*flags, "--conf", 0.01)
    cli(*flags)
    assert read_directory(RUN) == first
    assert "inside the run directory" in cli("detect", "--weights", weights, "--source", RUN, "--exist-ok", status=1)


def test_class_and_file_names_stay_text(cli, weights, tmp_path):
    names, checkpoint = ("../../самолёт", '=HYPERLINK("x")', "$\\frac{油罐$"), load_checkpoint(weights)
    replace(checkpoint, info=checkpoint.info.model_copy(update={"names": names})).save(weights)
    write_file("数据/지단 1.tif", make_image(3, 256))
    before = set(read_directory(tmp_path))
    cli("detect", "--weights", weights, "--source", "数据", "--save-txt", "--save-csv", "--save-crop", "--img", 256)
    assert all(name.startswith("runs/detect/exp/") for name in set(read_directory(tmp_path)) - before)
    assert len(list(RUN.glob("crops/*/지단 1.jpg"))) == 3 and (RUN / "labels/지단 1.txt").is_file()
    rows = list(csv.reader((RUN / "predictions.csv").read_text(encoding="utf-8").splitlines()))[1:]
    assert {row[1] for row in rows} == {names[0], f"'{names[1]}", names[2]}
    assert get_drawable_names(("самолёт", "\U0010fffd")) == ["самолёт", "class 1"]


def test_special_names_are_plotted_as_text(cli, dataset_copy, weights):
    names, checkpoint = ("_first", "$\\frac{x$", "самолёт"), load_checkpoint(weights)
    replace(checkpoint, info=checkpoint.info.model_copy(update={"names": names})).save(weights)
    write_file(dataset_copy, "val: images/val\nnames: [_first, '$\\frac{x$', самолёт]")
    assert "самолёт" in cli("val", "--data", dataset_copy, "--weights", weights)
    assert Path("runs/val/exp/PR_curve.png").is_file()


def test_unreadable_images_do_not_stop_the_others(cli, weights):
    valid_file = write_file("in/b.jpg", make_image(0))
    write_file("in/a.jpg", valid_file.read_bytes()[:1500])
    write_file("in/c.png", "text")
    write_file("in/d.tif", b"")
    write_file("in/e.mp4", "text")
    printed = cli("detect", "--weights", weights, "--source", "in", "--save-txt", status=1)
    assert all(f"Error: in{os.sep}{name}" in printed for name in ("a.jpg", "c.png", "d.tif", "e.mp4"))
    assert list(read_directory(RUN / "labels")) == ["b.txt"]


def test_vid_stride_selects_the_frames_of_a_video(cli, weights):
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (128, 128))
    for seed in range(5):
        writer.write(make_image(seed)[..., ::-1].copy())
    writer.release()
    cli("detect", "--weights", weights, "--source", "clip.avi", "--vid-stride", 2, "--save-txt")
    labels = read_directory(RUN / "labels")
    assert sorted(labels) == ["clip_1.txt", "clip_3.txt", "clip_5.txt"] and all(labels.values())
    assert cv2.VideoCapture(str(RUN / "clip.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 3


def test_resume_skips_what_is_done(cli, weights, monkeypatch):
    for seed in range(6):
        write_file(f"in/{seed}.png", make_image(seed))
    flags = ("detect", "--weights", weights, "--source", "in", "--save-txt", "--save-csv")
    cli(*flags, "--project", "uninterrupted")
    write_result = OutputWriter.write_result

    def write_or_interrupt(self, result):
        if result.plan.source.name == "4":
            raise KeyboardInterrupt
        return write_result(self, result)

    with monkeypatch.context() as patch:
        patch.setattr(OutputWriter, "write_result", write_or_interrupt)
        cli(*flags, status=130)
    for name in ("progress.jsonl", "predictions.csv"):
        write_file(RUN / name, (RUN / name).read_bytes() + b'{"truncated')
    assert "cannot change --conf-thres" in cli("detect", "--resume", "--conf", 0.5, status=1)
    assert "4 input(s) are done" in cli(*flags, "--resume")
    resumed, uninterrupted = read_directory(RUN), read_directory("uninterrupted/exp")
    assert resumed.pop("progress.jsonl") and uninterrupted.pop("progress.jsonl") and resumed == uninterrupted


def test_visualize_plots_features_and_update_strips_the_checkpoint(cli, tmp_path):
    last = Path(shutil.copy(ROOT / "tests/fixtures/v1/stopped/run/weights/last.pt", tmp_path))
    cli("detect", "--weights", last, "--source", write_file("a.png", make_image(0)), "--visualize", "--update")
    assert len(list(RUN.glob("a/stage*_features.png"))) == 9 and load_checkpoint(last).training is None


def test_runs_started_at_once_get_their_own_directories():
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: create_run_directory("runs", "exp", False), range(40)))) == 40


def test_torch_hub_results_have_yolov5s_members(weights):
    model = torch.hub.load(str(ROOT), "custom", weights, source="local")
    (expected,) = Detector(weights, conf_thres=0.4)(make_image(0))
    model.conf = 0.4
    results = model([write_file("a.png", make_image(0)), make_image(1)], size=128)
    assert (len(results), results.files, len(results.tolist())) == (2, ["a.jpg", "image1.jpg"], 2)
    table = results.pandas().xyxy[0]
    assert (
        list(table) == ["xmin", "ymin", "xmax", "ymax", "confidence", "class", "name"]
        and list(table["name"]) == expected.names
    )
    np.testing.assert_allclose(results.xywhn[0][:, 2] * 128, expected.boxes[:, 2] - expected.boxes[:, 0], atol=1e-3)
    np.testing.assert_array_equal(results.ims[0], make_image(0))
    results.save()
    assert len(results.crop()) == sum(map(len, results.pred)) and (RUN / "a.jpg").is_file()
    assert (results.render()[0] != make_image(0)).any() and expected.names[0] in str(results)
    assert model(torch.rand(1, 3, 64, 64)).shape == (1, 3 * (64 + 16), 8)
    assert torch.hub.load(str(ROOT), "yolov5n6", pretrained=False, classes=2, source="local").stride == 64


def test_torch_hub_explains_a_module_name_conflict(weights):
    write_file("utils.py", "")
    script = write_file(
        "main.py", f"import torch, utils\ntorch.hub.load({str(ROOT)!r}, 'custom', 'tiny.pt', source='local')"
    )
    assert "Install the wheel" in run_python(script, status=1, env={"PYTHONPATH": ""})
