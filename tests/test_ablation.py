"""skyolo ablate and its significance test."""

import csv
import itertools
import json
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest

from models.spec import load_spec
from skyolo import validate
from skyolo.ablation.job import _read_seconds, _record_seconds
from skyolo.ablation.report import is_significant
from skyolo.ablation.variants import PAPER_ROWS, build_variants, list_modules
from skyolo.comparison.job import compare_runs
from skyolo.options.ablate import AblateOptions
from skyolo.training import recipe
from tests.helpers import TINY


def test_a_study_reports_and_continues(cli, data, weights, monkeypatch):
    flags = ("ablate", "--data", data, "--cfg", TINY, "--weights", weights, "--img", 64, "--epochs", 1, "--batch", 4)
    flags += ("--variants", "box_loss=ciou", "box_loss=xiou,cos_lr=true")
    assert "(unknown)" in cli(*flags, "--seeds", 0)
    monkeypatch.setattr(recipe, "FINE_TUNING_RATE", 0.001)  # as after an upgrade
    printed = cli(*flags, "--seeds", 0, 1)
    assert (printed.count("has finished"), printed.count("xiou box loss")) == (2, 1)
    study = Path("runs/ablate/exp")
    first, second = (file.read_text() for file in study.glob("*ciou/seed*/hyp.yaml"))
    assert first == second
    baseline, _ = csv.DictReader((study / "ablation.csv").read_text().splitlines())
    runs = [100 * json.loads(file.read_text())["map50"] for file in study.glob("*ciou/seed*/metrics.json")]
    assert [float(baseline[f"coco_ap50_{part}"]) for part in ("mean", "sd")] == pytest.approx(
        [statistics.mean(runs), statistics.stdev(runs)], abs=1e-3
    )
    assert (study / "ablation.png").is_file() and "±" in (study / "ablation.md").read_text(encoding="utf-8")
    timed_runs = list(csv.DictReader((study / "runs.csv").read_text().splitlines()))
    assert [(run["seed"], float(run["seconds"]) > 0) for run in timed_runs] == [("0", True), ("1", True)] * 2

    assert "yolov5 protocol" in cli(*flags, "--seeds", 0, 1, "--protocol", "yolov5")
    rescored_runs = list(csv.DictReader((study / "runs.csv").read_text().splitlines()))
    assert [run["seconds"] for run in rescored_runs] == [run["seconds"] for run in timed_runs]
    best = study / "tiny box_loss=ciou/seed0/weights/best.pt"
    expected = 100 * validate(data=data, weights=best, protocol="yolov5", noplots=True).map50
    assert float(rescored_runs[0]["map50"]) == pytest.approx(expected, abs=1e-3)
    baseline, variant = csv.DictReader((study / "ablation.csv").read_text().splitlines())
    assert (baseline["modules"], variant["modules"]) == ("", "XIoU + cos_lr")
    compared, _ = csv.DictReader((compare_runs(runs=study, noplots=True) / "comparison.csv").read_text().splitlines())
    assert (compared["model"], compared["seeds"], compared["map50"]) == (
        baseline["variant"],
        "2",
        baseline["yolov5_ap50_mean"],
    )
    assert "another settings.yaml" in cli(*flags, "--epochs", 2, status=1)


def test_each_module_gets_a_tick():
    modules = list_modules(build_variants(AblateOptions(paper="faster", data="DIOR.yaml")))
    assert modules[:3] == [[], ["FasterConv"], ["C3CA"]]
    assert set(modules[-1]) == {"FasterConv", "CARAFE", "C3CA", "LADH", "XIoU"} == {*modules[-2], "XIoU"}
    # A study may also remove modules from the full model.
    options = AblateOptions(cfg=("faster-fasterconv-c3ca", "faster-fasterconv"), data="DIOR.yaml")
    assert list_modules(build_variants(options)) == [["C3CA"], []]


def test_the_box_type_and_the_dataset_flags_reach_every_run():
    values = {"box_type": "oriented", "class_field": "", "point_box_size": 3.0}
    options = AblateOptions(paper="drs", data="scene.tif", labels="trees.gpkg", **values)
    for variant in build_variants(options):
        assert variant.settings.items() >= values.items() and variant.settings["labels"] == ["trees.gpkg"]


def test_the_time_of_a_run_includes_its_interrupted_part(monkeypatch):
    monkeypatch.setattr("skyolo.ablation.job.time", SimpleNamespace(perf_counter=itertools.count(step=5).__next__))
    with pytest.raises(KeyboardInterrupt), _record_seconds(Path(), "seed0", is_resumed=False):
        raise KeyboardInterrupt
    for run_name in ("seed0", "seed1"):  # the second began before times were recorded
        with _record_seconds(Path(), run_name, is_resumed=True):
            pass
    assert _read_seconds(Path()) == {"seed0": 10, "seed1": None}


def test_significance_equals_a_hand_calculation():
    # With variances of 1, t is the gap over the root of 2/3, with 4 degrees of freedom: 2.776 x 0.816 = 2.27.
    assert [is_significant([gap + 1, gap + 2, gap + 3], [1, 2, 3]) for gap in (2.2, 2.3, -2.3)] == [False, True, True]


def test_fractional_degrees_of_freedom_are_not_rounded_down():
    # Variances of 1 and 4 give 2.94 degrees of freedom and a standard error of 1.29, so the critical gap is 4.16.
    # With 2 degrees of freedom it would be 5.55, and with pooled variances 3.58.
    assert [is_significant([gap - 2, gap, gap + 2], [-1, 0, 1]) for gap in (4.0, 4.5)] == [False, True]


@pytest.mark.filterwarnings("error")
def test_significance_with_no_variance_or_one_seed():
    assert [is_significant(scores, [5.0, 5.0]) for scores in ([5.0, 5.0], [6.0, 6.0], [6.0])] == [False, True, None]


@pytest.mark.parametrize("paper", PAPER_ROWS)
def test_the_papers_rows_are_distinct_models(paper):
    specs = [load_spec(f"{paper}-{row}").model_dump_json() for row in PAPER_ROWS[paper].split()]
    assert len(set(specs)) == len(specs) > 10
