import re

import numpy as np
import pytest
from PIL import Image

from models.checkpoints.checkpoint import load_checkpoint
from scripts import train_bundled
from skyolo import Detector, validate
from tests.helpers import ROOT, TINY, run_python, write_file
from utils.datasets.config import load_dataset

WEIGHTS = ROOT / "data/skyolo-nwpu.pt"


def test_the_file_is_small_and_is_what_the_script_trains():
    checkpoint = load_checkpoint(WEIGHTS)
    assert WEIGHTS.stat().st_size < 6e6 and checkpoint.training is None
    assert checkpoint.info.names == load_dataset("NWPU.yaml").names
    assert checkpoint.info.imgsz == train_bundled.COMMON_SETTINGS["imgsz"]
    assert checkpoint.info.scale == pytest.approx(0.545, abs=1e-3)
    assert len(checkpoint.history) == train_bundled.SECOND_STAGE["epochs"]
    card = WEIGHTS.with_suffix(".md").read_text(encoding="utf-8")
    assert all(f"| {name} |" in card for name in checkpoint.info.names)


def test_detect_defaults_to_the_bundled_weights_and_states_their_license_once(cli, weights):
    for name in ("photos/a.png", "photos/b.png"):
        write_file(name, np.zeros((64, 64, 3), np.uint8))
    output = run_python(ROOT / "detect.py", "--source", "photos", "--visualize")
    assert len(re.findall(r"skyolo-nwpu\.pt.*CC BY-NC 4\.0.*non-commercial", output)) == 1
    assert "NWPU" not in cli("detect", "--source", "photos", "--weights", weights)


def test_val_scores_are_those_of_the_model_card(real):
    metrics = validate(weights="skyolo-nwpu.pt", data=real / "nwpu/data.yaml", noplots=True)
    actual = {name: (row["instances"], row["map50"], row["map50_95"]) for name, row in metrics.classes.items()}
    actual["All"] = (metrics.instances, metrics.map50, metrics.map50_95)
    card = WEIGHTS.with_suffix(".md").read_text(encoding="utf-8").replace("**", "")
    rows = re.findall(r"^\| (\S+) \| (\d+) \| ([\d.]+) \| ([\d.]+) \|$", card, re.MULTILINE)
    assert {row[0] for row in rows} == actual.keys()
    for name, object_count, ap50, ap50_95 in rows:
        tolerance = 0.001 if name == "All" else 0.005  # on another CPU, a borderline match can change one class
        expected = (int(object_count), float(ap50) / 100, float(ap50_95) / 100)
        assert actual[name] == pytest.approx(expected, abs=tolerance), name


def test_a_scene_is_tiled_at_the_scale_of_the_original_images(real):
    scene = Image.new("RGB", (5000, 3000), "gray")
    scene.paste(Image.open(real / "native/NWPU VHR-10 dataset/positive image set/001.jpg"), (3000, 1000))
    (result,) = Detector(conf_thres=0.5)(scene)
    assert result.names == ["airplane"]
    label_box = np.add((563, 478, 630, 573), (3000, 1000, 3000, 1000))
    # The weights draw this airplane too short: by 8.8 px in the image alone, and by 10.4 px in the scene.
    np.testing.assert_allclose(result.boxes[0], label_box, rtol=0, atol=11)
    (expected,) = Detector(conf_thres=0.5, tile_scale=load_checkpoint(WEIGHTS).info.scale)(scene)
    np.testing.assert_allclose(result.boxes, expected.boxes, rtol=0, atol=0.1)


def test_the_script_trains_packs_and_continues(data, dataset_copy, tmp_path, monkeypatch):
    monkeypatch.setattr(train_bundled, "get_packaged_path", lambda name: tmp_path / name)
    monkeypatch.setattr(train_bundled, "OTHER_DATASETS", [dataset_copy])
    monkeypatch.setattr(train_bundled, "COMMON_SETTINGS", {"imgsz": 64, "noplots": True})
    monkeypatch.setattr(train_bundled, "FIRST_STAGE", train_bundled.FIRST_STAGE | {"cfg": TINY, "epochs": 1})
    monkeypatch.setattr(train_bundled, "SECOND_STAGE", train_bundled.SECOND_STAGE | {"epochs": 1})
    roots = [str(path.parent) for path in (data, dataset_copy)]
    monkeypatch.setattr("sys.argv", ["train_bundled", "--data", str(data), "--data-root", *roots])
    last = train_bundled.PROJECT_DIRECTORY / "second/weights/last.pt"
    train_bundled.main()
    modification_time = last.stat().st_mtime_ns
    train_bundled.main()
    assert last.stat().st_mtime_ns == modification_time
    packed = load_checkpoint(tmp_path / "data/skyolo-nwpu.pt")
    assert packed.info.scale == pytest.approx(64 / 939)
    float32_weights = load_checkpoint(last).weights
    for name, tensor in packed.build_model().state_dict().items():
        np.testing.assert_allclose(tensor, float32_weights[name], rtol=1e-3, atol=1e-7)
