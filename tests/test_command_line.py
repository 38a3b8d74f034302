import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from skyolo import SkyoloError, train
from skyolo.cli.main import COMMANDS
from skyolo.flags import parse_flags
from skyolo.jobs import merge_resumed_options, serialize_options
from skyolo.options.detect import DetectOptions
from skyolo.options.train import TrainOptions
from tests.helpers import ROOT, run_python, write_file
from utils.io.tables import format_console_table

YOLOV5_FLAGS = {
    "train": "weights cfg data hyp epochs batch-size imgsz rect resume nosave noval noautoanchor noplots evolve "
    "evolve_population resume_evolve bucket cache image-weights device multi-scale single-cls optimizer sync-bn "
    "workers project name exist-ok quad cos-lr label-smoothing patience freeze save-period seed local_rank entity "
    "upload_dataset bbox_interval artifact_alias",
    "val": "data weights batch-size imgsz conf-thres iou-thres max-det task device workers single-cls augment verbose "
    "save-txt save-hybrid save-conf save-json project name exist-ok half dnn",
    "detect": "weights source data imgsz conf-thres iou-thres max-det device view-img save-txt save-format save-csv "
    "save-conf save-crop nosave classes agnostic-nms augment visualize update project name exist-ok line-thickness "
    "hide-labels hide-conf half dnn vid-stride",
    "export": "data weights imgsz batch-size device half inplace keras optimize int8 per-tensor dynamic cache simplify "
    "mlmodel opset verbose workspace nms agnostic-nms topk-per-class topk-all iou-thres conf-thres include",
}


@pytest.mark.parametrize("command", YOLOV5_FLAGS)
def test_each_yolov5_flag_is_accepted_or_refused_by_name(cli, command):
    options = COMMANDS[command][0]
    for name in YOLOV5_FLAGS[command].split():
        if f"--{name}" in options.unsupported_flags:
            assert f"--{name} is not supported" in cli(command, f"--{name}", status=1)
        else:
            assert name.replace("-", "_") in options.__dataclass_fields__


@pytest.mark.parametrize("command", YOLOV5_FLAGS)
def test_help_imports_nothing_heavy(command):
    output = run_python("-X", "importtime", ROOT / f"{command}.py", "--help")
    assert "--weights" in output and not any(f" {name}\n" in output for name in ("torch", "numpy", "cv2", "pydantic"))


def test_detection_does_not_import_the_compiler(weights):
    code = "import sys, skyolo; skyolo.Detector('tiny.pt'); print('torch._dynamo' in sys.modules)"
    assert run_python("-c", code, env={"PYTHONPATH": str(ROOT)}).strip() == "False"


def test_yolov5s_abbreviations_still_parse_beside_additional_flags():
    assert parse_flags(TrainOptions, "", ["--dat", "d", "--ba", "8", "--img", "320", "--co", "--cache"]) == {
        "data": ["d"],
        "batch_size": 8,
        "imgsz": 320,
        "cos_lr": True,
        "cache": "ram",
    }
    assert parse_flags(DetectOptions, "", ["--conf=0.4", "--iou", "0.5"]) == {"conf_thres": 0.4, "iou_thres": 0.5}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train", "--data is required, as in"),
        ("detect", "--source is required, as in"),
        ("detect --source 0", "cameras"),
        ("detect --source absent", "absent: no such file"),
        ("detect --weights a.pt b.pt", "ensembles"),
        ("detect --conf 25", "from 0 to 1"),
        ("detect --tile big", "auto, off or"),
        ("train --epocs 3", "Did you mean '--epochs'"),
        ("train --data RSOD.yaml --device 7", "usable GPU"),
        ("train --resume", "no such run"),
        ("export --include tflite", "--include onnx"),
        ("export --include openvino --int8", "needs --data"),
        ("train --data RSOD.yaml --device gpu", "takes cpu, cuda, mps or a GPU index"),
        ("detect photo.jpg", "Each value follows its flag"),
        ("trian", "Did you mean 'train'"),
    ],
)
def test_invalid_arguments_get_one_message(cli, command, message):
    assert message in cli(*command.split(), status=1)


@pytest.mark.parametrize(
    ("command", "values", "message"),
    [
        ("train", {"rect": True, "image_weights": True}, "Choose one"),
        ("val", {"save_conf": True}, "--save-txt"),
        ("detect", {}, "--source is required"),
        ("detect", {"source": "a.jpg", "save_format": 1}, "--save-txt"),
        ("export", {"include": "engine"}, "--tensorrt"),
        ("export", {"include": "onxx"}, "Did you mean 'onnx'"),
        ("export", {"include": "onnx", "int8": True, "half": True, "data": "a.yaml"}, "excludes --half"),
        ("export", {"simplify": True}, "--include onnx"),
        ("export", {"include": "onnx", "optimize": True}, "--include torchscript"),
        ("export", {"imgsz": [32, 32, 32]}, "a height and a width"),
        ("info", {"weights": "best.pt", "nc": 2}, "Give a model"),
        ("ablate", {"paper": "drs", "cfg": "a.yaml"}, "--paper chooses"),
    ],
)
def test_options_refuse_conflicting_flags_before_any_job_starts(command, values, message):
    options_class, _, _ = COMMANDS[command]
    with pytest.raises(SkyoloError, match=message):
        options_class(**values)


def test_a_resumed_job_may_repeat_a_flag_without_the_flag_that_it_requires():
    saved_values = serialize_options(DetectOptions(source="photos", save_txt=True, save_conf=True))
    kwargs = {"resume": True, "save_conf": True}
    options = merge_resumed_options(DetectOptions(**kwargs), kwargs, saved_values, ())
    assert options.save_txt and options.save_conf and Path(options.source).name == "photos"


def test_a_tab_in_a_yaml_is_named(cli):
    assert "not tabs" in cli("info", "--cfg", write_file("tab.yaml", "nc: 3\nhead:\n\t- []"), status=1)
    assert "not tabs" not in cli("info", "--cfg", write_file("bracket.yaml", "nc: 3\nhead: ]"), status=1)


def test_the_api_checks_its_keywords():
    with pytest.raises(SkyoloError, match="Did you mean 'batch_size'"):
        train(batchsize=3)
    with pytest.raises(SkyoloError, match="--epochs takes a value of type int"):
        train(epochs=1.5)


def test_a_missing_extra_prints_its_install_command(cli, weights, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert 'pip install ".[export]"' in cli("export", "--weights", weights, "--include", "onnx", status=1)


requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals, links and descriptors")


@requires_posix
@pytest.mark.parametrize("arguments", ["train --hyp", "val --project", "detect --source", "export --weights"])
def test_paths_that_cannot_be_resolved_name_their_flag(cli, arguments):
    Path("loop").symlink_to("loop")
    flag_name = arguments.split()[1]
    assert f"{flag_name} loop/a: its symbolic links form a loop" in cli(*arguments.split(), "loop/a", status=1)
    assert f"{flag_name} ~no-user/a: cannot expand '~no-user'" in cli(*arguments.split(), "~no-user/a", status=1)


def start_command(*arguments, env=None, **streams):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": ""} | (env or {})
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.Popen([sys.executable, "-m", "skyolo", *map(str, arguments)], env=environment, **streams)


WAITING_PLUGIN = """
import os, signal, time
try:
    print("waiting", flush=True)
    time.sleep(60)
finally:
    {cleanup}
    print("cleaned up")
"""


@requires_posix
@pytest.mark.parametrize(
    ("signal_name", "cleanup", "status", "message"),
    [
        ("SIGINT", "pass", 130, b"Interrupted."),
        ("SIGTERM", "os.kill(os.getpid(), signal.SIGTERM)", 143, b"Terminated."),
    ],
)
def test_signals_run_finally_blocks_and_print_no_traceback(signal_name, cleanup, status, message):
    plugin = write_file("waiting.py", WAITING_PLUGIN.format(cleanup=cleanup))
    # A shell starts a background job with SIGINT ignored, and children inherit that.
    process = start_command(
        "detect", "--source", ".", "--plugin", plugin, preexec_fn=lambda: signal.signal(2, signal.SIG_DFL)
    )
    assert process.stdout.readline() == b"waiting\n"
    process.send_signal(getattr(signal, signal_name))
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (status, b"cleaned up\n")
    assert errors.strip() == message + b" Continue with --resume."


@requires_posix
def test_a_signal_during_an_import_takes_effect_after_it():
    write_file("fragile.py", "import os, signal\nos.kill(os.getpid(), signal.SIGTERM)\nprint('imported')")
    plugin = write_file("importing.py", "import fragile, time\nfor _ in range(600): time.sleep(0.1)")
    process = start_command("detect", "--source", ".", "--plugin", plugin)
    assert process.communicate(timeout=60)[0] == b"imported\n" and process.returncode == 143


@requires_posix
def test_a_closed_pipe_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    process = start_command("--help", stdout=writer)
    os.close(writer)
    assert process.communicate(timeout=60)[1] == b"" and process.returncode == 1


@requires_posix
@pytest.mark.parametrize("descriptor", [1, 2])
def test_a_command_runs_with_a_closed_standard_stream(data, weights, descriptor):
    flags = ("--data", data, "--weights", weights, "--noplots")
    process = start_command("val", *flags, preexec_fn=lambda: os.close(descriptor))
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0 and Path("runs/val/exp/metrics.json").is_file(), errors
    assert b"Results are in" not in output


def test_chinese_names_print_on_a_cp1252_stream(dataset_copy):
    names = "names: [飞机, 油罐, véhicule]"
    dataset = write_file(dataset_copy.with_name("中文.yaml"), f"train: images/train\nval: images/val\n{names}")
    process = start_command("check", "--data", dataset, "--name", "结果", env={"PYTHONIOENCODING": "cp1252"})
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    assert b"\\u98de\\u673a" in output and b"v\xe9hicule" in output and Path("runs/check/结果").is_dir()


def test_table_columns_align_with_wide_characters_and_accents():
    table = format_console_table(("Class", "n"), [("飞机", 1), ("e\u0301", 20)])
    assert table.splitlines() == ["Class   n", "飞机    1", "e\u0301      20"]
