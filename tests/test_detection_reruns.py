"""detect.py with --exist-ok and --resume: nothing is lost, nothing is stale, and outputs are not read back."""

import csv
import json
import os
import random
import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from models.checkpoints.checkpoint import load_checkpoint
from skyolo import SkyoloError, validate
from skyolo.inference.detection.job import detect
from skyolo.inference.detection.outputs import OutputWriter
from skyolo.inference.inputs import list_input_files
from skyolo.synthetic import generate_overhead_image, write_dataset
from tests.helpers import read_directory, write_file, write_raster
from utils.visualization.drawing import save_image

RUN = Path("runs/detect/exp")
VRT = """<VRTDataset rasterXSize="128" rasterYSize="128">{}</VRTDataset>""".format(
    "".join(
        f'<VRTRasterBand dataType="Byte" band="{band}"><SimpleSource><SourceFilename relativeToVRT="1">source.tif'
        f"</SourceFilename><SourceBand>{band}</SourceBand></SimpleSource></VRTRasterBand>"
        for band in (1, 2, 3)
    )
)


def make_image(seed):
    return generate_overhead_image(np.random.default_rng(seed), 128)[0]


def read_rows(directory=RUN):
    return list(csv.reader((directory / "predictions.csv").read_text(encoding="utf-8").splitlines()))[1:]


def count_rows(directory=RUN):
    return Counter(row[0] for row in read_rows(directory))


@pytest.fixture
def run_detect(weights):
    """Detects into RUN, by default in a directory with a.png and b.png."""
    for seed, name in enumerate("ab"):
        write_file(f"in/{name}.png", make_image(seed))
    defaults = {"weights": weights, "source": "in", "exist_ok": True, "save_csv": True, "save_txt": True}
    return lambda **kwargs: detect(**defaults | kwargs)


def test_exist_ok_keeps_other_inputs_rows_and_replaces_its_own(run_detect):
    run_detect(source="in/a.png")
    rows_of_a = read_rows()
    run_detect(source="in/a.png", save_csv=False)
    run_detect(source="in/b.png")
    run_detect(source="in/b.png")
    counts = count_rows()
    assert read_rows()[: len(rows_of_a)] == rows_of_a and counts["a.png"] == len(rows_of_a) > 0
    assert counts["b.png"] == len((RUN / "labels/b.txt").read_text().splitlines()) > 0
    run_detect(source=write_file("elsewhere/a.png", make_image(1)))  # another file with the same name
    assert count_rows()["a.png"] == counts["a.png"] + counts["b.png"]
    counts = count_rows()
    (RUN / "progress.jsonl").unlink()
    run_detect(source="in/b.png")
    assert count_rows() == counts


@pytest.mark.parametrize("source", ["in", "list.txt"])
def test_resume_keeps_the_rows_of_a_moved_input(run_detect, source):
    write_file("list.txt", "in/a.png\nin/b.png\n")
    run_detect(source=source)
    before = read_rows()
    Path("in/a.png").rename("a.png")
    detect(resume=RUN)
    assert read_rows() == before and "a.png" in count_rows()


@pytest.mark.parametrize("name", ["labels/b.txt", "b.png", "predictions.csv", "crops/*/b.jpg"])
def test_an_edited_output_stops_a_rerun_before_any_write(run_detect, name):
    run_detect(save_crop=True)
    edited = next(RUN.glob(name))
    edited.write_bytes(b"".join(edited.read_bytes().splitlines(keepends=True)[:-1]))
    before = read_directory(RUN)
    with pytest.raises(SkyoloError, match=f"{edited.name} has been modified"):
        run_detect(save_crop=True, conf_thres=0.9)
    assert read_directory(RUN) == before


def test_resume_keeps_the_edited_labels_of_a_finished_input(run_detect):
    run_detect()
    write_file(RUN / "labels/a.txt", "corrected")
    write_file("in/b.png", np.full((128, 128, 3), 90, np.uint8))
    detect(resume=RUN)
    assert read_directory(RUN / "labels") == {"a.txt": b"corrected", "b.txt": b""} and set(count_rows()) == {"a.png"}


def test_resume_redoes_a_vrt_whose_source_changed(run_detect):
    write_raster("source.tif", make_image(0))
    run_detect(source=write_file("mosaic.vrt", VRT))
    assert read_rows()
    write_raster("source.tif", np.full((128, 128, 3), 90, np.uint8))
    detect(resume=RUN)
    assert not read_rows() and not (RUN / "labels/mosaic.txt").read_text()


@pytest.mark.parametrize("changed", ["weights", "data", "plugin", None])
def test_resume_redoes_everything_when_a_dependency_changed(run_detect, cli, weights, changed):
    write_file("base.yaml", "names: [one, two, three]")
    run_detect(data=write_file("data.yaml", "base: base.yaml"), plugin=write_file("plugin.py", ""))
    before = count_rows()
    if changed == "weights":
        replace(load_checkpoint(weights), history=[{"epoch": 0.0}]).save(weights)
    elif changed:
        write_file(*(("base.yaml", "names: [x, y, z]") if changed == "data" else ("plugin.py", "VALUE = 1")))
    else:  # as a copy to another disk does
        os.utime(weights, (1, 1))
    printed = cli("detect", "--resume", "--plugin", "plugin.py")
    assert f"{0 if changed else 2} input(s) are done" in printed and count_rows() == before
    assert ({row[1] for row in read_rows()} <= set("xyz")) == (changed == "data")


def test_an_interrupted_version_1_run_resumes(run_detect, cli):
    run_detect()
    expected = read_rows()
    header, first, _ = map(json.loads, (RUN / "progress.jsonl").read_text().splitlines())
    del header["dependencies"], first["path"]
    write_file(RUN / "progress.jsonl", f"{json.dumps(header)}\n{json.dumps(first)}\n")
    for hidden_file in RUN.glob(".skyolo-*"):
        hidden_file.unlink()
    assert "1 input(s) are done" in cli("detect", "--resume") and read_rows() == expected
    run_detect()
    assert read_rows() == expected


def test_a_table_that_is_open_in_excel_is_completed_at_the_end(run_detect, monkeypatch):
    open_path = Path.open

    def refuse_append(path, mode="r", *args, **kwargs):
        if path.name == "predictions.csv" and "a" in mode:
            raise PermissionError(13, "Permission denied")
        return open_path(path, mode, *args, **kwargs)

    expected = read_rows(run_detect(name="unlocked"))
    monkeypatch.setattr(Path, "open", refuse_append)
    assert read_rows(run_detect()) == expected


def test_a_live_run_cannot_be_resumed(run_detect, monkeypatch):
    write_outputs, refusals = OutputWriter.write_result, []

    def resume_then_write(self, result):
        with pytest.raises(SkyoloError, match="in use") as raised:
            detect(resume=RUN)
        refusals.append(raised)
        return write_outputs(self, result)

    monkeypatch.setattr(OutputWriter, "write_result", resume_then_write)
    run_detect()
    assert len(refusals) == 2 and len(set(map(tuple, read_rows()))) == len(read_rows())


def test_outputs_are_inputs_only_when_named(run_detect):
    directory = run_detect(project="in", save_crop=True)
    save_image(Path("in/a_boxes.png"), make_image(0))
    write_file("list.txt", "".join(f"{path}\n" for path in sorted(Path("in").rglob("*.*g"))))
    for source in ("in", "in/**/*.*g", "list.txt"):
        assert list_input_files(source) == [Path("in/a.png"), Path("in/b.png")]
    for source in (directory, "in/*/*.png"):
        with pytest.raises(SkyoloError, match="skyolo's outputs"):
            list_input_files(source)
    assert list_input_files(directory / "a.png") == list_input_files(directory / "a*.png") == [directory / "a.png"]
    assert set(list_input_files(directory / "crops")) == set(directory.glob("crops/*/*.jpg"))


def test_drawings_in_a_users_directory_are_not_inputs(run_detect):
    write_file("album/c.png", make_image(2))
    run_detect(project=".", name="album")
    assert list_input_files("album") == [Path("album/c.png")] and Path("album/a.png").is_file()


@pytest.mark.parametrize("seed", range(40))
def test_inputs_are_byte_identical_after_any_job(weights, tmp_path, seed):
    rng = random.Random(seed)
    write_dataset(Path("generated"), {"val": 2}, 64)
    shutil.copytree("generated", "dataset", ignore=shutil.ignore_patterns(".*"))
    write_raster("dataset/images/val/scene.tif", make_image(0)[:64, :64])
    write_file("dataset/images/val/scene.geojson", "the user's own")
    if rng.random() < 0.5:
        Path("dataset/images").rename("storage")
        Path("dataset/images").symlink_to(tmp_path / "storage")
    Path("linked").mkdir()
    Path("linked/labels").symlink_to(tmp_path / "dataset/labels/val")
    Path("alias").symlink_to(tmp_path / "dataset/images/val")
    write_file("list.txt", "dataset/images/val/val0000.jpg\ndataset/images/val/scene.tif\n")
    before = read_directory(tmp_path)
    targets = ["dataset", "dataset/images/val", "dataset/labels/val", "dataset/labels", "linked", "alias", "new", "."]
    for _ in range(3):
        target = tmp_path / rng.choice(targets)
        kwargs = {"weights": weights, "project": target.parent, "name": target.name, "exist_ok": rng.random() < 0.8}
        if rng.random() < 0.5:
            job, flags = validate, ("save_txt", "save_json", "save_dota")
            kwargs |= {"data": "dataset/data.yaml", "noplots": True}
        else:
            job, flags = detect, ("save_txt", "save_csv", "save_crop", "nosave")
            kwargs |= {"source": rng.choice(["dataset", "alias", "list.txt", "dataset/images/*/*.jpg"])}
        with suppress(SkyoloError):
            job(**kwargs, **{flag: rng.random() < 0.7 for flag in flags})
        assert {name: (tmp_path / name).read_bytes() for name in before} == before, kwargs
