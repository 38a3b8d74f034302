import functools
import http.server
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.releases import find_release_name, find_weights
from models.spec import load_spec
from skyolo import Detector
from skyolo.synthetic import generate_overhead_image
from tests.helpers import FIXTURES, QUICK, write_file
from utils.core.errors import SkyoloError


def test_a_checkpoint_holds_only_plain_values(cli, data):
    cli("train", "--data", data, *QUICK, "--epochs", 1, "--save-period", 1)
    for path in Path("runs/train/exp/weights").iterdir():
        assert torch.serialization.get_unsafe_globals_in_checkpoint(path) == []
        assert torch.load(path, weights_only=True)["version"] == 2


def test_both_format_versions_open_and_give_the_same_boxes():
    paths = [FIXTURES / version / "tiny.pt" for version in ("v1", "v2")]
    assert [torch.load(path)["version"] for path in paths] == [1, 2]
    v1_info, v2_info = (load_checkpoint(path).info for path in paths)
    assert (v1_info.scale_range, v1_info.gsd) == (None, None)
    assert (v2_info.scale_range, v2_info.gsd) == ((0.8, 1.25), 0.5)
    image = generate_overhead_image(np.random.default_rng(0), 128)[0]
    expected, actual = (Detector(path)(image)[0] for path in paths)
    assert len(expected)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    np.testing.assert_array_equal(actual.scores, expected.scores)


@pytest.mark.parametrize(("name", "expected"), [("yolov5n", "yolov5n.pt"), ("yolov5s6", "yolov5s6.pt")])
def test_a_models_release_does_not_depend_on_its_anchors(name, expected):
    spec = load_spec(name)
    assert find_release_name(spec) == find_release_name(spec.model_copy(update={"anchors": None})) == expected


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_invalid_checkpoints_are_refused_with_their_cause(cli, weights):
    torch.save({"model": Payload()}, "code.pt")
    torch.save({"layer.weight": torch.zeros(1)}, "other.pt")
    torch.save(torch.load(weights) | {"version": 3}, "newer.pt")
    torch.save(torch.load(weights) | {"weights": {}}, "empty.pt")
    write_file("cut.pt", weights.read_bytes()[:9000]), write_file("text.pt", "hello")
    messages = {
        "code": "mkdir",
        "other": "not a skyolo or YOLOv5",
        "newer": "newer skyolo",
        "empty": "do not fit",
        "cut": "damaged",
        "text": "not a checkpoint",
        "absent": "no such",
    }
    for name, message in messages.items():
        assert message in cli("info", "--weights", f"{name}.pt", status=1)
    assert not Path("ran").exists()


@pytest.fixture
def release_directory(tmp_path, monkeypatch):
    directory = tmp_path / "server"
    directory.mkdir()
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("SKYOLO_RELEASE_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("SKYOLO_OFFLINE", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield directory
    server.shutdown()
    server.server_close()


def test_a_release_is_kept_only_once_it_opens(release_directory, weights, monkeypatch):
    for content in (None, "<html>Sign in</html>", weights.read_bytes()[:9000]):
        if content:
            write_file(release_directory / "yolov5n.pt", content)
        with pytest.raises(SkyoloError, match=r"Cannot fetch yolov5n\.pt"):
            find_weights("yolov5n.pt")
        assert not list(Path("cache/weights").iterdir())
    served_path = write_file(release_directory / "yolov5n.pt", weights.read_bytes())
    with monkeypatch.context() as patch, pytest.raises(SkyoloError, match="SKYOLO_OFFLINE"):
        patch.setenv("SKYOLO_OFFLINE", "1")
        find_weights("yolov5n.pt")
    cached_path = find_weights("yolov5n.pt")
    served_path.unlink()
    assert find_weights("yolov5n.pt") == cached_path and load_checkpoint(cached_path).info.names[0] == "aircraft"


def test_default_weights_may_be_missing_but_named_ones_may_not(cli, data):
    flags = ("train", "--data", data, "--cfg", "yolov5n.yaml", "--img", 64, "--epochs", 1, "--noplots")
    assert "Training starts from scratch" in cli(*flags)
    assert "SKYOLO_OFFLINE" in cli(*flags, "--weights", "yolov5n.pt", status=1)


def test_default_weights_match_the_width(cli, data, real, release_directory):
    write_file(release_directory / "yolov5n.pt", (real / "yolov5-reference/yolov5n.pt").read_bytes())
    flags = ("train", "--data", data, "--img", 64, "--epochs", 1, "--noplots")
    printed = cli(*flags, "--cfg", "yolov5n-faster.yaml")
    assert all(part in printed for part in ("yolov5n.pt (GPL-3.0)", "Transferred", "xiou box loss"))
    assert "same width" in cli(*flags, "--cfg", "yolo-drs.yaml", "--weights", "yolov5n.pt", status=1)


@pytest.mark.parametrize(("recipe", "inherits"), [((), True), (("--hyp", "hyp.scratch-low.yaml"), False)])
def test_boxes_are_inherited_across_classes_by_our_recipe_alone(cli, data, weights, recipe, inherits):
    source = load_checkpoint(weights)
    cli("train", "--data", data, "--weights", weights, "--single-cls", "--epochs", 1, "--img", 64, "--noplots", *recipe)
    trained = load_checkpoint(Path("runs/train/exp/weights/last.pt"))
    for predictors in zip(*(checkpoint.build_model().head.m for checkpoint in (source, trained)), strict=True):
        before, after = (predictor.weight.unflatten(0, (3, -1)) for predictor in predictors)
        assert after.shape[1] == 6 < before.shape[1]
        similarity = torch.cosine_similarity(before[:, :5].flatten(), after[:, :5].flatten(), 0)
        assert similarity > 0.99 if inherits else similarity < 0.3
