"""Wherever the outputs of train, check and export are directed, every existing file keeps its bytes."""

import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from skyolo import SkyoloError, export, train
from skyolo.cli.check import check_dataset
from skyolo.synthetic import write_dataset
from tests.helpers import ROOT, TINY, read_directory, write_file

DATA = "dataset/data.yaml"
OUTPUT_DIRECTORIES = (".", "dataset", "dataset/images/val", "dataset/labels", "alias", "linked", "previous", "new")
# A user's files that have the names of outputs.
USER_FILES = ("dataset/labels/problems.txt", "previous/problems.txt", "linked/samples.jpg", "results.csv", "opt.yaml")


def write_inputs(rng, weights, root):
    write_dataset(Path("generated"), {"train": 4, "val": 2}, 64)
    shutil.copytree("generated", "dataset", ignore=shutil.ignore_patterns(".*"))
    # These carry skyolo's metadata, so only their being inputs protects them.
    for name in ("previous/weights/best.pt", "previous/weights/last.pt"):
        write_file(name, weights.read_bytes())
    for name in ("hyp.yaml", "previous/hyp.yaml"):
        shutil.copy(ROOT / "data/hyps/hyp.scratch-low.yaml", name)
    for name in rng.sample(USER_FILES, 4):
        write_file(name, "a user's file")
    Path("alias").symlink_to(root / "dataset")
    Path("linked").mkdir()
    Path("linked/weights").symlink_to(root / "previous/weights")


def sample_output_kwargs(rng, root, name):
    directory = root / name
    return {"project": directory.parent, "name": directory.name, "exist_ok": rng.random() < 0.9}


def run_and_compare(job, kwargs, root, expected):
    """Run `job`, which may be refused, and assert that the `expected` files are unchanged. Return whether it ran."""
    has_run = False
    with suppress(SkyoloError):
        job(**kwargs)
        has_run = True
    assert [name for name, content in expected.items() if (root / name).read_bytes() != content] == [], kwargs
    return has_run


@pytest.mark.parametrize("seed", range(3))
def test_training_leaves_inputs_byte_identical(weights, tmp_path, seed):
    rng = random.Random(seed)
    write_inputs(rng, weights, tmp_path)
    initial_weights = rng.choice(["previous/weights/best.pt", "linked/weights/last.pt"])
    expected = read_directory(tmp_path)
    run_count = 0
    for name in rng.sample(OUTPUT_DIRECTORIES, len(OUTPUT_DIRECTORIES)):
        kwargs = {"data": DATA, "cfg": TINY, "weights": initial_weights, "imgsz": 64, "epochs": 1, "noplots": True}
        kwargs |= {"hyp": rng.choice([None, "hyp.yaml"]), "cache": rng.choice([None, "disk"])}
        run_count += run_and_compare(train, kwargs | sample_output_kwargs(rng, tmp_path, name), tmp_path, expected)
    assert 0 < run_count < len(OUTPUT_DIRECTORIES)


@pytest.mark.parametrize("seed", range(3))
def test_checking_leaves_inputs_byte_identical(weights, tmp_path, seed):
    rng = random.Random(seed)
    write_inputs(rng, weights, tmp_path)
    expected = read_directory(tmp_path)
    run_count = 0
    for name in rng.sample(OUTPUT_DIRECTORIES, len(OUTPUT_DIRECTORIES)):
        kwargs = {"data": DATA, "cfg": TINY, "imgsz": 64} | sample_output_kwargs(rng, tmp_path, name)
        run_count += run_and_compare(check_dataset, kwargs, tmp_path, expected)
    assert 0 < run_count < len(OUTPUT_DIRECTORIES)


@pytest.mark.parametrize("seed", range(3))
def test_exporting_leaves_inputs_byte_identical(weights, tmp_path, seed):
    rng = random.Random(seed)
    suffix = rng.choice([".torchscript", ".onnx"])
    for name in ("free.pt", "occupied.pt", "linked.pt", f"misnamed{suffix}"):
        shutil.copy(weights, name)
    write_file(f"occupied{suffix}", "another program's export")
    Path(f"linked{suffix}").symlink_to(tmp_path / "linked.pt")
    Path("misnamed.pt").symlink_to(tmp_path / f"misnamed{suffix}")
    expected = read_directory(tmp_path)
    names = ["free.pt", "occupied.pt", "linked.pt", "misnamed.pt", f"misnamed{suffix}"]
    exported_names = []
    for name in rng.sample(names, len(names)):
        kwargs = {"weights": name, "include": suffix[1:], "imgsz": 32, "dynamic": rng.random() < 0.5}
        if run_and_compare(export, kwargs, tmp_path, expected):
            exported_names.append(name)
    assert exported_names == ["free.pt"]
