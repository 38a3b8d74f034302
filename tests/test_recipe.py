"""Hyperparameters, the default recipe, and the anchors that they configure."""

import itertools

import numpy as np
import pytest
import torch

from models.heads.anchor_fitting import compute_best_possible_recall, fit_anchors
from skyolo.training.hyp import Hyp, load_hyp
from skyolo.training.optimizers import ModelEMA
from skyolo.training.recipe import build_default_recipe
from tests.helpers import FIXTURES, write_file
from utils.core.choices import BOX_TYPES


def test_anchors_fit_the_labels():
    rng, cluster_sizes = np.random.default_rng(0), np.array([[3, 3], [40, 4], [90, 100]])
    sizes = cluster_sizes[rng.integers(3, size=600)] * rng.uniform(0.9, 1.1, (600, 2))
    np.testing.assert_allclose(fit_anchors(sizes, 3, 4, rng), cluster_sizes, rtol=0.1)


def test_anchors_fit_tiny_labels_among_larger_ones():
    sizes = np.repeat([[1.2, 1.2], [200, 0.6], [40, 40]], 50, 0)
    np.testing.assert_allclose(fit_anchors(sizes, 3, 4, np.random.default_rng(0)), sizes[::50], rtol=0.05)


def test_best_possible_recall_counts_the_labels_within_the_size_ratio():
    sizes, anchors = np.array([[10, 10], [10, 41], [39, 3]]), np.array([[10, 10]])
    assert compute_best_possible_recall(sizes, anchors, 4) == pytest.approx(2 / 3)


@pytest.mark.parametrize("epochs", [10, 300])
def test_no_setting_jumps_between_50_and_100_000_images(epochs):
    image_counts = np.geomspace(50, 100_000, 200).round().astype(int).tolist()  # each is 4% more than the last
    recipes = [build_default_recipe(count, epochs, 16, pretrained=True).model_dump() for count in image_counts]
    assert {(recipe.pop("optimizer"), recipe.pop("box_loss")) for recipe in recipes} == {("Muon", "ciou")}
    for smaller, larger in itertools.pairwise(recipes):
        for name, value in filter(lambda item: item[1] != larger[item[0]], smaller.items()):
            is_count = type(value) is int  # it is rounded
            assert larger[name] == pytest.approx(value, rel=0.1, abs=1 if is_count else 0), name
    assert recipes[-1]["muon_lr"] >= 0.15 * recipes[0]["muon_lr"]


def test_only_oriented_boxes_are_rotated_by_any_angle():
    assert [build_default_recipe(400, 16, 16, True, box_type=name).degrees for name in BOX_TYPES] == [0, 180]


def test_the_recipe_follows_the_length_of_the_run():
    short, longer = (build_default_recipe(400, epochs, 16, pretrained=True) for epochs in (16, 64))
    assert (short.optimizer, short.nominal_batch, short.warmup_epochs, short.warmup_min_batches) == ("Muon", 16, 1, 20)
    assert (short.muon_lr, longer.muon_lr, longer.warmup_epochs) == (0.002, 0.001, 3)
    assert (short.match_focus, short.inherit_boxes) == (3, True)
    assert build_default_recipe(2, 1, 16, pretrained=True).ema_steps > 0
    assert build_default_recipe(400, 16, 16, pretrained=True, optimizer="SGD").lr0 == Hyp().lr0


def test_the_ema_of_a_short_run_averages_about_its_last_6_percent():
    hyp = build_default_recipe(400, 16, 16, pretrained=True)  # 400 steps
    layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    ema = ModelEMA(layer, rise_steps=hyp.ema_steps)
    for step in range(1, 401):
        layer.weight.fill_(step)
        ema.update()
    lag_in_steps = 400 - ema.network.weight.item()
    assert 15 < lag_in_steps < 25


@pytest.mark.parametrize("name", ["hyp.scratch-low.yaml", "hyp.faster.yaml", "data/hyps/hyp.drs.yaml"])
def test_the_defaults_equal_the_shipped_yolov5_hyperparameters(name):
    assert load_hyp(name) == Hyp()


def test_a_hyp_file_overrides_only_its_own_keys():
    assert load_hyp(write_file("custom.yaml", "lr0: 2e-2\nanchors: 3.37")) == Hyp(lr0=0.02, anchors=3)


def test_the_hyp_file_of_a_version_1_run_is_read():
    assert load_hyp(FIXTURES / "v1/stopped/run/hyp.yaml").transpose == 0.5
