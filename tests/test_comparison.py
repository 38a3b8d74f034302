"""skyolo compare, from scored runs to tables and figures."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from skyolo import SkyoloError, validate
from skyolo.comparison import job
from skyolo.comparison.job import compare_runs
from skyolo.comparison.tables import Column, Table, build_score_column, save_tables
from tests.helpers import TINY_WEIGHTS, write_file
from utils.io.latex import escape_latex
from utils.io.run_directory import COMPARISON_FIGURES

AWKWARD_NAMES = ["_a & 50% $x^2$ #1 {~} \\input{x}", '[b] --c <|> "`', "=飞机", "*d"]
RELEASED_KEYS = "protocol precision recall map50 map50_95 images instances classes map_by_size coco split milliseconds"


@pytest.fixture(scope="module")
def scored_runs(data, tmp_path_factory):
    project = tmp_path_factory.mktemp("scored")
    shutil.copy(TINY_WEIGHTS, project / "tiny.pt")
    for name, imgsz in (("large", 128), ("small", 64)):
        validate(data=data, weights=project / "tiny.pt", imgsz=imgsz, noplots=True, project=project, name=name)
    return project


@pytest.fixture
def runs(scored_runs):
    return [Path(shutil.copytree(scored_runs / name, name)) for name in ("large", "small")]


def read_table(directory):
    return list(csv.DictReader((directory / "comparison.csv").read_text(encoding="utf-8").splitlines()))


@pytest.mark.filterwarnings("error:Glyph")
def test_runs_give_every_table_and_figure(runs, monkeypatch):
    monkeypatch.setattr(job, "MIN_BOOTSTRAP_IMAGES", 6)
    write_file(runs[0] / "results.csv", " epoch, train/box_loss, metrics/mAP_0.5\n 0, 0.1, nan\n 1, 0.05, 0.5\n")
    directory = compare_runs(runs=runs, names=AWKWARD_NAMES[::2], images=["val0001.jpg"], heatmap=True)
    large, small = read_table(directory)
    first, second = (json.loads((run / "metrics.json").read_text()) for run in runs)
    assert (large["model"], small["model"]) == (AWKWARD_NAMES[0], "'=飞机")
    assert float(large["ap50 truck"]) == pytest.approx(100 * first["classes"]["truck"]["map50"], abs=1e-3)
    difference = 100 * (second["map50_95"] - first["map50_95"])
    assert float(small["map50_95_difference"]) == pytest.approx(difference, abs=1e-3)
    assert float(small["map50_95_difference_low"]) < difference < float(small["map50_95_difference_high"]) < 0
    assert float(large["gflops"]) == pytest.approx(4 * float(small["gflops"]), abs=5 * 0.0005)  # three decimals
    assert float(large["megabytes"]) == pytest.approx(TINY_WEIGHTS.stat().st_size / 1e6, abs=1e-3)
    assert all((directory / f"{stem}.{suffix}").is_file() for stem in COMPARISON_FIGURES for suffix in ("png", "pdf"))


def test_images_are_paired_by_name_and_not_by_order(runs, dataset_copy, weights, monkeypatch):
    monkeypatch.setattr(job, "MIN_BOOTSTRAP_IMAGES", 6)
    images = sorted(dataset_copy.parent.glob("images/val/*"))
    for group, group_images in (("a", images[3:]), ("b", images[:3])):
        for image in group_images:
            write_file(dataset_copy.parent / "images" / group / image.name, image.read_bytes())
            label = dataset_copy.parent / f"labels/val/{image.stem}.txt"
            write_file(dataset_copy.parent / "labels" / group / label.name, label.read_bytes())
    reordered = write_file(dataset_copy.with_name("r.yaml"), "base: data.yaml\nval: [images/a, images/b]")
    validate(data=reordered, weights=weights, imgsz=64, noplots=True)
    _, same = read_table(compare_runs(runs=[runs[1], "runs/val/exp"], noplots=True))
    assert [float(same[f"map50_95_difference{end}"]) for end in ("", "_low", "_high")] == [0, 0, 0]


def move_label(root):
    class_id, x, *rest = (root / "labels/val/val0002.txt").read_text().split(" ")
    write_file(root / "labels/val/val0002.txt", " ".join([class_id, str(float(x) + 0.01), *rest]))


def replace_image(root):
    shutil.copy(root / "images/val/val0000.jpg", root / "images/val/val0003.jpg")


@pytest.mark.parametrize(
    ("options", "edit_dataset", "message"),
    [
        ({"protocol": "voc07"}, None, "protocols are coco and voc07"),
        ({"task": "train"}, None, "6 images of val and 12 of train"),
        ({"conf_thres": 0.25}, None, "--conf-thres was 0.001 and 0.25"),
        ({"single_cls": True}, None, "only one has the class"),
        ({}, move_label, "labels of the image val0002 differ"),
        ({}, replace_image, "image val0003 is not the same"),
    ],
)
def test_different_data_or_protocols_are_refused(runs, dataset_copy, weights, options, edit_dataset, message):
    if edit_dataset:
        edit_dataset(dataset_copy.parent)
    validate(data=dataset_copy, weights=weights, noplots=True, **options)
    with pytest.raises(SkyoloError, match=message):
        compare_runs(runs=[runs[0], "runs/val/exp"])
    assert not Path("runs/compare").exists()


def test_a_run_of_the_first_release_gets_scores_and_no_interval(runs, monkeypatch):
    monkeypatch.setattr(job, "MIN_BOOTSTRAP_IMAGES", 6)
    metrics = json.loads((runs[1] / "metrics.json").read_text())
    for values in metrics["classes"].values():
        del values["map75"], values["false_positives"]
    write_file("old/metrics.json", json.dumps({key: metrics[key] for key in RELEASED_KEYS.split()}))
    _, old = read_table(compare_runs(runs=[runs[0], "old"], noplots=True))
    assert float(old["map50"]) == pytest.approx(100 * metrics["map50"], abs=1e-3) and old["map50_difference"]
    assert old["map50_difference_low"] == old["map75"] == old["parameters"] == ""


def test_weights_that_changed_are_not_measured(data, weights):
    validate(data=data, weights=weights, noplots=True)
    write_file(weights, weights.read_bytes() + b"\0")
    (row,) = read_table(compare_runs(runs=["runs/val/exp"], noplots=True))
    assert row["map50"] and not row["parameters"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("metrics.json", "{", "not the scores"),
        ("metrics.json", '{"map50": 1}', "protocol: Field required"),
        ("matches.npz", "PK\3\4", "damaged"),
        ("matches.npz", "", "damaged"),
    ],
)
def test_damaged_files_are_named(runs, file, content, message):
    write_file(runs[1] / file, content)
    with pytest.raises(SkyoloError, match=f"{file}.*{message}"):
        compare_runs(runs=runs)


def test_bad_arguments_are_refused(runs):
    for options, message in (
        ({"runs": []}, "Name the runs"),
        ({"runs": ["."]}, "has no metrics.json"),
        ({"runs": runs, "names": ["a"]}, "1 name.s. for 2"),
        ({"runs": runs, "images": ["val001"]}, "Did you mean"),
    ):
        with pytest.raises(SkyoloError, match=message):
            compare_runs(**options)


def test_latex_syntax_is_escaped():
    assert escape_latex("a_b & 5% --x-y\n\\end") == r"a\_b \& 5\% -{}-x-y \textbackslash{}end"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_names_compile_as_text():
    names = [name for name in AWKWARD_NAMES if name.isascii()]
    columns = [Column("Model", names), build_score_column(names[0], [[1, 2], [3], []]), Column("tick", "✓✓ ")]
    save_tables(Path(), "table", [Table("50% ± 1.", columns)])
    subprocess.run(["pdflatex", "-halt-on-error", "document.tex"], check=True, capture_output=True)
    assert r"\textbf{3.0}" in Path("table.tex").read_text()
