"""The commands and examples of the README and the docs, run on tiny generated inputs."""

import importlib
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import shapely

from models.checkpoints.checkpoint import Checkpoint, load_checkpoint
from models.registry import LAYERS
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import Detector, SkyoloError
from skyolo.cli.main import COMMANDS
from skyolo.flags import parse_flags
from skyolo.inference.detection.video import open_video_writer
from skyolo.synthetic import generate_overhead_image
from tests.helpers import ROOT, TINY, run_python, write_file, write_raster
from tests.label_writers import convert_to_map, write_vector_file
from utils.core.registry import Registry
from utils.datasets.config import load_dataset

PAGES = [ROOT / "README.md", ROOT / "data/skyolo-nwpu.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELL_LANGUAGES = ("bash", "sh", "shell", "console")
SKYOLO_COMMAND = re.compile(
    r"(?:(?:python -m )?skyolo (\w+)|(?:python|torchrun .*?) (train|val|detect|export)\.py)(.*)"
)
OTHER_COMMAND = re.compile(r"(?:make|pip|dask) |python -m (?:scripts|benchmarks)\b")
MIN_COMMAND_COUNTS = {
    "README.md": 4,
    "datasets.md": 3,
    "detection.md": 4,
    "exports.md": 3,
    "extending.md": 1,
    "maps.md": 8,
    "papers.md": 5,
    "training.md": 5,
    "tutorial.md": 7,
}
QUICK_TRAINING = ("--epochs", 1, "--img", 64, "--batch", 4, "--noplots")
"""Appended to each training command. Its model, weights, hyperparameters and dataset stay as typed."""


def find_code_blocks(page, language):
    blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [code for block_language, code in blocks if block_language == language]


def list_shell_lines(page):
    """Return the lines to type: all of a shell block, but only those after a prompt in a console block."""
    lines = []
    for language in (*SHELL_LANGUAGES, "", "text"):
        for block in find_code_blocks(page, language):
            block_lines = [line.strip() for line in block.replace("\\\n", " ").splitlines()]
            if language == "console":
                lines += [line.removeprefix("$ ") for line in block_lines if line.startswith("$ ")]
            elif language in SHELL_LANGUAGES:
                lines += [line for line in block_lines if line and not line.startswith("#")]
            else:
                lines += [line for line in block_lines if SKYOLO_COMMAND.match(line)]
    return lines


def list_commands(page):
    """Return (line, command, flags) for each skyolo command on `page`."""
    matches = filter(None, map(SKYOLO_COMMAND.match, list_shell_lines(page)))
    return [(match[0], match[1] or match[2], shlex.split(match[3], comments=True)) for match in matches]


def format_voc_label(class_name):
    box = "<xmin>10</xmin><ymin>10</ymin><xmax>40</xmax><ymax>30</ymax>"
    return f"<annotation><object><name>{class_name}</name><bndbox>{box}</bndbox></object></annotation>"


def write_public_datasets():
    """Write a few images in the layout of each dataset that the docs keep in the home directory."""
    rng = np.random.default_rng(0)

    def write_image(path):
        write_file(path, generate_overhead_image(rng, 64)[0])

    for split in ("train", "val", "test"):
        stems = [f"{split}{index}" for index in range(2)]
        write_file(f"DIOR/ImageSets/Main/{split}.txt", "\n".join(stems))
        for stem in stems:
            write_image(f"DIOR/JPEGImages/{stem}.jpg")
            write_file(f"DIOR/Annotations/{stem}.xml", format_voc_label("ship"))
            write_image(f"DOTA/{split}/images/{stem}.png")
            if split != "test":
                write_file(f"DOTA/{split}/labelTxt/{stem}.txt", "10 10 40 10 40 30 10 30 ship 0")
    for stem in ("0001", "0002", "4001"):
        write_image(f"SIMD/{stem}.jpg")
        write_file(f"SIMD/{stem}.txt", "0 0.5 0.5 0.4 0.3")
    for class_name in ("aircraft", "oiltank", "overpass", "playground"):
        for index in range(4):
            write_image(f"RSOD/{class_name}/JPEGImages/{class_name}_{index}.jpg")
            write_file(f"RSOD/{class_name}/Annotation/xml/{class_name}_{index}.xml", format_voc_label(class_name))


def write_weights_for_dataset(weights, dataset_file):
    """Write as best.pt a model with the classes of `dataset_file`, as training on that dataset would."""
    names = load_dataset(dataset_file).names
    checkpoint = load_checkpoint(weights)
    model = DetectionModel(checkpoint.spec.with_values(nc=len(names)))
    info = checkpoint.info.model_copy(update={"names": names})
    Checkpoint(model.spec, model.state_dict(), info).save(Path("best.pt"))


@pytest.fixture
def workspace(dataset_copy, weights, tmp_path, monkeypatch):
    """The files that the docs assume: best.pt, yolov5n.pt, my.yaml, photos/ and city.tif. It is also the home."""
    importlib.import_module("skyolo.api")  # fills every registry, so that only the additions of a test are undone
    for module in list(sys.modules.values()):
        if getattr(module, "__name__", "").startswith(("models.", "utils.")):
            for registry in [value for value in vars(module).values() if isinstance(value, Registry)]:
                monkeypatch.setattr(registry, "entries", dict(registry.entries))
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    shutil.copy(weights, "best.pt")
    shutil.copy(ROOT / "data/skyolo-nwpu.pt", "yolov5n.pt")  # it has that architecture
    write_file("my.yaml", f"base: {dataset_copy}\npath: {dataset_copy.parent}\ntest: images/train")
    pixels, _ = generate_overhead_image(np.random.default_rng(0), 300)
    write_file("photos/a.jpg", pixels)
    write_raster("city.tif", pixels)
    with open_video_writer(Path("flight.mp4"), 10) as add_frame:
        for left in range(0, 16, 4):
            add_frame(pixels[:128, left : left + 128])
    write_file("corrected/classes.txt", "\n".join(load_dataset(dataset_copy).names))
    for directory in ("images", "labels"):
        shutil.copytree(dataset_copy.parent / directory / "val", f"corrected/{directory}")
    squares = [shapely.box(x, y, x + 20, y + 20) for x in range(10, 280, 40) for y in range(10, 280, 40)]
    write_vector_file("trees.gpkg", convert_to_map(squares))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_is_collected_and_has_valid_flags(page):
    unknown = [line for line in list_shell_lines(page) if not (SKYOLO_COMMAND.match(line) or OTHER_COMMAND.match(line))]
    assert not unknown
    assert len(list_commands(page)) >= MIN_COMMAND_COUNTS.get(page.name, 0)
    for _, command, flags in list_commands(page):
        options_class, _, _ = COMMANDS[command]
        options_class.from_values(parse_flags(options_class, command, flags))


@pytest.mark.parametrize(
    "page",
    [
        page for page in PAGES if list_commands(page) and page.name not in ("extending.md", "maps.md", "tutorial.md")
    ],  # own tests
    ids=lambda page: page.name,
)
def test_commands_run_as_typed(page, workspace, weights, cli):
    write_public_datasets()
    for line, command, flags in list_commands(page):
        values = parse_flags(COMMANDS[command][0], command, flags)
        # These need a cluster, GPUs or minutes, and have separate tests. The files that they name must load.
        if line.startswith("torchrun") or values.keys() & {"scheduler", "tensorrt"} or command in ("ablate", "demo"):
            assert all(load_spec(name) for name in np.ravel(values.get("cfg", [])).tolist())
            continue
        if command == "val" and "data_root" in values:
            write_weights_for_dataset(weights, values["data"][0])
        if command == "val" and values["weights"] == ["skyolo-nwpu.pt"]:
            write_file("my.yaml", f"{Path('my.yaml').read_text()}\nnames: {list(load_dataset('NWPU.yaml').names)}")
        is_new_training = command in ("train", "prune") and "resume" not in values
        cli(command, *flags, *(QUICK_TRAINING if is_new_training else ()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, workspace):
    for code in find_code_blocks(page, "python"):
        exec(code.replace('"path/to/skyolo"', repr(str(ROOT))), {})
    for text in find_code_blocks(page, "yaml"):
        path = write_file("example.yaml", text)
        assert load_dataset(path) if "names:" in text else DetectionModel(load_spec(path))
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()


def test_the_tutorial_runs_as_typed_in_an_empty_directory(cli):
    page = ROOT / "docs/tutorial.md"
    shortened = {"demo": ("--images", 8), "train": ("--epochs", 1)}
    for _, command, flags in list_commands(page):
        cli(command, *flags, *shortened.get(command, ()))
    assert find_code_blocks(page, "yaml") == [Path("airfield/data.yaml").read_text()]
    for path in re.findall(r"`(runs/[^`]+)`", page.read_text(encoding="utf-8")):
        assert Path(path).exists(), path
    assert "takes no --epochs" in cli("demo", "--dataset", "other", "--epochs", 1, status=1)


def test_the_documented_plugins_train_resume_detect_and_export(workspace, dataset_copy, cli):
    page = ROOT / "docs/extending.md"
    write_file("cbam.py", "\n".join(find_code_blocks(page, "python")))
    write_file("cbam.yaml", find_code_blocks(page, "yaml")[0])
    for split in ("train", "val"):
        for image in (dataset_copy.parent / "images" / split).iterdir():
            write_file(dataset_copy.parent / f"labels/{split}/{image.stem}.csv", "truck,10,10,40,30")
    write_file("my.yaml", Path("my.yaml").read_text() + "\nformat: csv")
    flags = next(flags for _, _, flags in list_commands(page) if "cbam.py" in flags)
    output = cli("train", *flags, *QUICK_TRAINING, "--epochs", 2, "--save-period", 1, "--box-loss", "distance")
    assert "12 images, 12 objects" in output and "distance box loss" in output
    assert "at epoch 1" in cli("train", "--resume", "runs/train/exp/weights/epoch0.pt", "--plugin", "cbam.py")
    best = ("--weights", "runs/train/exp/weights/best.pt")
    cli("detect", *best, "--source", "photos", "--plugin", "cbam.py")
    cli("export", *best, "--include", "onnx", "--dynamic", "--plugin", "cbam.py")
    unfused, fused = re.search(r"([\d,]+) unfused, ([\d,]+) fused", cli("info", *best, "--plugin", "cbam.py")).groups()
    assert int(unfused.replace(",", "")) > int(fused.replace(",", ""))
    del LAYERS.entries["CBAM"]
    with pytest.raises(SkyoloError, match=r"unknown layer 'CBAM'.*--plugin"):
        Detector(best[1])
    assert len(Detector("runs/train/exp/weights/best.onnx")("photos")) == 1
    assert "bad.py, line 2: NameError" in cli(
        "info", "--cfg", TINY, "--plugin", write_file("bad.py", "\noops"), status=1
    )


def test_the_wheel_runs_the_demo_beside_a_users_utils_module(tmp_path):
    build = f"import os, hatchling.build; os.chdir({str(ROOT)!r}); hatchling.build.build_wheel({str(tmp_path)!r})"
    run_python("-c", build)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), "site", "zip")
    assert [path.name for path in Path("site").iterdir() if path.suffix != ".dist-info"] == ["skyolo"]
    for name in ("utils.py", "models.py"):
        write_file(name, f"raise SystemExit('{name} of the working directory was imported')")
    environment = {"PYTHONPATH": str(tmp_path / "site")}
    output = run_python("-m", "skyolo", "demo", "--epochs", 1, "--images", 8, env=environment)
    assert "Look at" in output and Path("runs/demo/exp/detect/scene0.jpg").is_file()
    output = run_python("-m", "skyolo", "detect", "--source", "runs/demo/exp/detect/scene0.jpg", env=environment)
    assert "non-commercial" in output and Path("site/skyolo/data/skyolo-nwpu.md").is_file()
