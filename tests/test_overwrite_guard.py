"""skyolo replaces only its own unmodified outputs, and a failed write changes nothing."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from skyolo import Detector, SkyoloError
from skyolo.jobs import open_run_directory
from skyolo.options.train import TrainOptions
from skyolo.options.val import ValOptions
from tests.helpers import FIXTURES, read_directory, write_file
from utils.io.errors import FileLockedError, OverwriteError, WriteError
from utils.io.files import get_cache_directory, write_atomically, write_text
from utils.io.manifest import MANIFEST_NAME
from utils.io.run_directory import is_run_directory
from utils.io.staging import stage_output

REUSE_KWARGS = {"project": ".", "name": "run", "exist_ok": True}


def test_only_an_unmodified_output_is_replaced():
    output, user_file = Path("out/a.txt"), write_file("out/b.txt", "labels")
    write_text(output, "first")
    write_text(output, "second")
    with pytest.raises(OverwriteError, match="no record"):
        write_text(user_file, "x")
    status = output.stat()
    output.write_text("edited")  # with the same size and time
    os.utime(output, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(OverwriteError, match="modified"), write_atomically(output):
        pytest.fail("The refusal must precede the work.")
    assert (output.read_text(), user_file.read_text()) == ("edited", "labels")
    assert sorted(os.listdir("out")) == [MANIFEST_NAME, "a.txt", "b.txt"]


def test_symbolic_links_do_not_bypass_the_guard():
    ground_truth = write_file("labels/a.txt", "ground_truth")
    write_text(Path("out/a.txt"), "ground_truth")
    Path("out/link.txt").symlink_to(ground_truth.absolute())
    Path("out/dangling.txt").symlink_to("absent")
    Path("out/labels").symlink_to(ground_truth.parent.absolute())
    for name in ("link.txt", "dangling.txt", "labels/a.txt"):
        with pytest.raises(OverwriteError):
            write_text(Path("out", name), "prediction")
    assert read_directory("labels") == {"a.txt": b"ground_truth"}


def test_an_edit_during_a_long_write_is_kept():
    write_text(output := Path("a.txt"), "first")
    with pytest.raises(OverwriteError), write_atomically(output) as temporary:
        temporary.write_text("second")
        output.write_text("edited")
    assert output.read_text() == "edited"


def test_records_survive_a_copy_and_a_truncated_line():
    write_text(Path("out/a.txt"), "first")
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    with Path("copy", MANIFEST_NAME).open("a") as file:
        file.write('\n["b.txt", "0f')
    write_text(Path("copy/a.txt"), "second")
    shutil.move("copy", "moved")
    write_text(Path("moved/a.txt"), "third")
    assert Path("moved/a.txt").read_text() == "third"


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        (PermissionError(13, "Access is denied"), FileLockedError),
        (OSError(28, "No space left on device"), WriteError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failure_between_record_and_rename_keeps_the_previous_file(monkeypatch, failure, expected):
    def fail_rename(*_):
        raise failure

    write_text(output := Path("out/results.csv"), "first")
    with monkeypatch.context() as patch, pytest.raises(expected) as raised:
        patch.setattr(Path, "replace", fail_rename)
        write_text(output, "second")
    assert raised.type is expected and output.read_text() == "first" and not list(Path("out").glob(".partial-*"))
    write_text(output, "third")


def test_many_threads_and_repeated_writes_keep_the_manifest_valid_and_small():
    def write_repeatedly(index):
        for count in range(600):
            write_text(Path(f"out/{index}.txt"), str(count))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_repeatedly, range(4)))
    assert {Path(f"out/{index}.txt").read_text() for index in range(4)} == {"599"}
    assert len(Path("out", MANIFEST_NAME).read_text().splitlines()) < 1100


def test_cache_files_need_no_record():
    with write_atomically(write_file(get_cache_directory() / "images/ab/abc.npy", "old")) as temporary:
        temporary.write_text("new")
    assert read_directory(get_cache_directory()) == {"images/ab/abc.npy": b"new"}


def test_result_save_replaces_only_a_file_that_it_wrote(weights):
    photo = write_file("photo.jpg", np.full((64, 64, 3), 200, np.uint8))
    original = photo.read_bytes()
    detector = Detector(weights)
    for value in (10, 90):
        (result,) = detector(np.full((64, 64, 3), value, np.uint8))
        result.save("out.png")
    assert np.asarray(Image.open("out.png"))[0, 0, 0] == 90
    with pytest.raises(OverwriteError):
        result.save(photo)
    for name in ("out.json", "out", "photo.jpg/out.png"):
        with pytest.raises(SkyoloError, match=name):
            result.save(name)
    assert photo.read_bytes() == original and not Path("out.json").exists()


@pytest.mark.parametrize("link", ["run/images", "run/labels", "dataset/a.jpg", None])
def test_a_run_directory_that_reaches_an_input_is_refused_before_any_write(link, tmp_path):
    write_file("run/real.jpg", "pixels")
    write_file("dataset/real.jpg", "pixels")
    input_path = {"run/images": "run/images/real.jpg", "run/labels": "dataset/real.jpg", None: "run/real.jpg"}
    if link:
        Path(link).symlink_to(tmp_path / ("dataset" if link.startswith("run") else "run/real.jpg"))
    before = read_directory(tmp_path)
    paths = [Path(input_path.get(link, link))]
    with pytest.raises(OverwriteError, match="inside"), open_run_directory(ValOptions(**REUSE_KWARGS), "val", paths):
        pass
    assert read_directory(tmp_path) == before


def test_validation_may_write_beside_its_weights_but_training_may_not():
    weights = [Path(shutil.copytree(FIXTURES / "v1/stopped/run", "run")) / "weights/best.pt"]
    with open_run_directory(ValOptions(**REUSE_KWARGS), "val", weights) as directory:
        assert directory == Path("run")
    with (
        pytest.raises(OverwriteError, match="inside"),
        open_run_directory(TrainOptions(**REUSE_KWARGS), "train", weights),
    ):
        pass


def test_a_run_directory_has_one_writer():
    options = TrainOptions(**REUSE_KWARGS)
    with open_run_directory(options, "train", []) as directory:
        in_progress = write_file(directory / ".partial-0123.pt", "")
        with pytest.raises(SkyoloError, match="in use"), open_run_directory(options, "train", [], directory):
            pass
        assert in_progress.exists()
    with open_run_directory(options, "train", [], directory):
        assert not in_progress.exists()


def test_a_version_1_run_is_adopted_unless_it_was_edited_afterwards():
    directory = Path(shutil.copytree(FIXTURES / "v1/stopped/run", "run", copy_function=shutil.copyfile))
    write_file(directory / "weights/.partial-abcd1234/best.onnx", "a killed export")
    assert is_run_directory(directory) and not is_run_directory(FIXTURES / "v1/stopped/data")
    later = (directory / "weights/last.pt").stat().st_mtime + 60
    os.utime(directory / "results.csv", (later, later))
    with (
        pytest.raises(OverwriteError, match=r"results\.csv"),
        open_run_directory(TrainOptions(**REUSE_KWARGS), "train", []),
    ):
        pass
    with open_run_directory(TrainOptions(), "train", [], directory):
        write_text(directory / "results.csv", "rewritten")
    assert sorted(os.listdir(directory / "weights")) == ["best.pt", "last.pt"]


def test_a_yolov5_run_is_not_overwritten():
    for name in ("opt.yaml", "hyp.yaml", "results.csv", "weights/best.pt"):
        write_file(f"run/{name}", "weights: yolov5s.pt\n")
    before = read_directory("run")
    with pytest.raises(OverwriteError), open_run_directory(TrainOptions(**REUSE_KWARGS), "train", []):
        pass
    assert read_directory("run") == before


def test_a_users_directory_does_not_become_a_run_directory():
    write_file("run/photo.jpg", "pixels")
    with open_run_directory(ValOptions(**REUSE_KWARGS), "val", []) as directory:
        pass
    assert os.listdir(directory) == ["photo.jpg"]
    with open_run_directory(ValOptions(**REUSE_KWARGS), "val", []):
        write_text(directory / "metrics.json", '{"map50_95": 0}')
    assert not is_run_directory(directory)


def stage_model(text):
    with stage_output(Path("out/model")) as draft:
        write_file(draft / "model.xml", text)
        write_file(draft / "model.bin", text)


def test_a_directory_is_swapped_whole_and_keeps_a_users_files(monkeypatch):
    def fail_rename(*_):
        raise OSError(28, "No space left on device")

    Path("out").mkdir()
    stage_model("first")
    write_file("out/model/notes/a.md", "mine")
    before = read_directory("out")
    with monkeypatch.context() as patch, pytest.raises(WriteError, match="No space"):
        patch.setattr(Path, "replace", fail_rename)  # after the previous directory has been moved away
        stage_model("second")
    assert read_directory("out") == before
    stage_model("third")
    files = read_directory("out/model")
    assert (files["model.xml"], files["model.bin"], files["notes/a.md"]) == (b"third", b"third", b"mine")
    write_file("out/model/model.xml", "edited")
    with pytest.raises(OverwriteError):
        stage_model("fourth")
    assert Path("out/model/model.bin").read_text() == "third" and os.listdir("out") == ["model"]


def test_staging_recovers_from_a_kill_and_leaves_alone_a_running_process():
    write_file("out/.partial-killed00/.previous/other/model.xml", "previous")
    with stage_output(Path("out/slow.onnx")) as draft:
        write_file(draft, "slow")
        stage_model("first")
    assert sorted(os.listdir("out")) == [MANIFEST_NAME, "model", "other", "slow.onnx"]
    assert Path("out/other/model.xml").read_text() == "previous"


@pytest.mark.parametrize("format_name", ["torchscript", "onnx", "openvino"])
def test_an_export_replaces_an_unrecorded_export_but_not_an_edited_one(cli, weights, format_name, tmp_path):
    if format_name != "torchscript":
        pytest.importorskip(format_name)
    flags = ("export", "--weights", weights, "--include", format_name, "--img", 32)
    cli(*flags)
    for manifest in list(tmp_path.rglob(MANIFEST_NAME)):  # the first release kept none
        manifest.unlink()
    cli(*flags)
    target = Path("tiny_openvino_model/tiny.bin" if format_name == "openvino" else f"tiny.{format_name}")
    edited = write_file(target, target.read_bytes() + b"\0").read_bytes()
    assert "modified" in cli(*flags, status=1) and target.read_bytes() == edited


def test_an_export_keeps_another_programs_file_and_refuses_before_any_format(cli, weights):
    write_file("tiny.onnx", "YOLOv5's own export")
    assert "no record" in cli("export", "--weights", weights, "--include", "torchscript", "onnx", status=1)
    assert Path("tiny.onnx").read_text() == "YOLOv5's own export" and not Path("tiny.torchscript").exists()
