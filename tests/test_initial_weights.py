"""Training preserves what its initial weights know."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from models.checkpoints.checkpoint import Checkpoint, load_checkpoint
from models.checkpoints.info import ModelInfo
from models.checkpoints.transfer import copy_weights, match_classes
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import train, validate
from skyolo.training.hyp import Hyp, load_hyp
from skyolo.training.recipe import adapt_recipe, build_default_recipe
from skyolo.training.step import TrainStep
from tests.helpers import TINY, have_same_weights, randomize_weights, write_file
from tests.test_training import LAST, RUN, raise_interrupt, stop_in_epoch

BEST = RUN / "weights/best.pt"
NAMES = ["aircraft", "storage tank", "truck"]
SHORT_RUN = ("--epochs", 1, "--batch", 4, "--noplots")


def renumber_classes(dataset_yaml, names, original_names=NAMES):
    """Rewrite the dataset with the class order `names`."""
    for label_file in dataset_yaml.parent.glob("labels/*/*.txt"):
        rows = [line.split(" ", 1) for line in label_file.read_text().splitlines()]
        label_file.write_text("\n".join(f"{names.index(original_names[int(old)])} {box}" for old, box in rows))
    dataset_yaml.write_text(f"train: images/train\nval: images/val\nnames: {names}\n")


def build_network(head, class_count):
    text = TINY.read_text().replace("Detect, [nc, anchors]", f"{head}, [nc, anchors{', 64' * (head != 'Detect')}]")
    return DetectionModel(load_spec(write_file("model.yaml", text)).with_values(nc=class_count)).eval()


@pytest.mark.parametrize("head", ["Detect", "ADH", "LADH"])
@pytest.mark.parametrize(
    ("names", "source_ids"),
    [("dcba", [3, 2, 1, 0]), ("abcde", [0, 1, 2, 3, None]), ("c", [2]), ("dxab", [3, None, 0, 1])],
)
def test_each_class_keeps_its_logits(head, names, source_ids):
    source, network = randomize_weights(build_network(head, 4)), build_network(head, len(names))
    checkpoint = Checkpoint(source.spec, source.state_dict(), ModelInfo(names=tuple("abcd")))
    transfer = copy_weights(checkpoint, network, True, match_classes("abcd", names))
    assert (transfer.new_rows, transfer.parameter_fraction < 1) == (([9], True) if None in source_ids else ([], False))
    images = torch.rand(1, 3, 32, 32)
    for actual, expected in zip(network(images), source(images), strict=True):
        torch.testing.assert_close(actual[..., :5], expected[..., :5])
        for class_id, source_id in enumerate(source_ids):
            equal_ids = [
                i for i in range(4) if torch.allclose(actual[..., 5 + class_id], expected[..., 5 + i], 0, 1e-4)
            ]
            assert equal_ids == ([] if source_id is None else [source_id])


@pytest.mark.parametrize(
    ("source_names", "names", "expected"),
    [
        (["storage-tank", "Ship"], ["ship", "Storage Tank"], {0: 1, 1: 0}),
        (["cat", "dog"], ["ship", "tank"], {}),
        (["0", "1"], ["ship", "tank"], {0: 0, 1: 1}),
        (["ship", "tank"], ["class0", "class1"], {0: 0, 1: 1}),
        (["0", "1"], ["ship", "tank", "car"], {}),
        (["12", "11"], ["11", "12"], {0: 1, 1: 0}),
        (["item"], ["tree"], {0: 0}),
        (["ship", "tank"], ["item"], {}),
        (["-", "-", "a"], ["-", "-", "a"], {0: 0, 1: 1, 2: 2}),
    ],
)
def test_class_names_are_matched(source_names, names, expected):
    assert match_classes(source_names, names) == expected


@pytest.mark.parametrize("names", [NAMES, NAMES[::-1], ["helipad", *NAMES]])
def test_a_short_continuation_keeps_the_score(cli, dataset_copy, weights, names):
    expected = validate(weights=weights, data=dataset_copy, noplots=True).map50_95
    renumber_classes(dataset_copy, names)
    output = cli("train", "--data", dataset_copy, "--weights", weights, *SHORT_RUN)
    assert f"matched for 3 of {len(names)} classes" in output
    assert ("new: helipad" in output) == ("helipad" in names)
    assert validate(weights=LAST, data=dataset_copy, noplots=True).map50_95 > expected - 0.03
    assert validate(weights=BEST, data=dataset_copy, noplots=True).map50_95 > expected - 1e-3


def test_aliases_match_classes(cli, dataset_copy, weights):
    renumber_classes(dataset_copy, ["vehicle", "plane", "storage tank"], ["plane", "storage tank", "vehicle"])
    write_file(dataset_copy, dataset_copy.read_text() + "aliases: {aircraft: plane, truck: vehicle}")
    output = cli("train", "--data", dataset_copy, "--weights", weights, *SHORT_RUN)
    assert "vehicle (from truck), plane (from aircraft), storage tank." in output
    assert load_checkpoint(LAST).history[0]["metrics/mAP_0.5"] > 0.85


@pytest.mark.parametrize("scenario", ["resumed", "only last.pt kept", "nosave"])
def test_best_is_never_worse_than_the_initial_weights(cli, data, weights, monkeypatch, scenario):
    hyp = write_file("destructive.yaml", "optimizer: Adam\nlr0: 0.2\nwarmup_epochs: 0\nwarmup_min_batches: 0")
    flags = ("train", "--data", data, "--weights", weights, "--hyp", hyp, *SHORT_RUN, "--epochs", 2)
    if scenario == "nosave":
        cli(*flags, "--nosave", "--noval")
    else:
        stop_in_epoch(monkeypatch, 0, raise_interrupt)
        cli(*flags, status=130)
        assert have_same_weights(BEST, weights)
        if scenario == "only last.pt kept":
            BEST.unlink()
        assert "the initial weights" in cli("train", "--resume")
    assert have_same_weights(BEST, weights) and load_checkpoint(LAST).history[-1]["metrics/mAP_0.5"] < 0.5
    assert load_hyp(RUN / "hyp.yaml") == load_hyp(hyp)
    assert [line.split(",")[0].strip() for line in (RUN / "results.csv").read_text().splitlines()] == [
        "epoch",
        "0",
        "1",
    ]


def test_only_a_new_class_learns_at_the_full_rate(cli, dataset_copy, weights, monkeypatch):
    renumber_classes(dataset_copy, ["aircraft", "silo", "truck"], ["aircraft", "silo", "truck"])
    update_weights, changes = TrainStep._update_weights, []

    def record_bias_change(train_step, _, momentum):
        bias = train_step.network.head.m[0].bias
        previous = bias.detach().clone()
        rates = [group.initial_lr for group in train_step.optimizer.groups]  # without the warm-up
        update_weights(train_step, torch.tensor(rates), momentum)
        changes.append((bias.detach() - previous).abs().view(3, 8).amax(0).tolist())

    monkeypatch.setattr(TrainStep, "_update_weights", record_bias_change)
    cli("train", "--data", dataset_copy, "--weights", weights, *SHORT_RUN, "--batch", 12)
    # Adam's first step moves each value by its rate: the recipe's 0.006, times sqrt(1 / 3600) for a run of one step.
    assert changes == [pytest.approx([0.0001] * 6 + [0.006, 0.0001], rel=0.02)]


def test_a_continuation_resumes_bit_for_bit(cli, dataset_copy, weights, monkeypatch):
    renumber_classes(dataset_copy, ["helipad", *NAMES])
    flags = ("train", "--data", dataset_copy, "--weights", weights, *SHORT_RUN, "--epochs", 2, "--freeze", 2, "--rect")
    cli(*flags, "--project", "uninterrupted")
    stop_in_epoch(monkeypatch, 1, raise_interrupt)
    cli(*flags, status=130)
    cli("train", "--resume")
    assert all(have_same_weights(path, Path("uninterrupted/exp/weights") / path.name) for path in (BEST, LAST))


def test_weights_that_detect_nothing_get_the_full_rate(data):
    torch.manual_seed(0)
    network = build_network("Detect", 3)
    Checkpoint(network.spec, network.state_dict(), ModelInfo(names=NAMES, imgsz=64)).save(Path("untrained.pt"))
    train(data=data, weights="untrained.pt", epochs=1, batch_size=4, noplots=True)
    assert load_hyp(RUN / "hyp.yaml").muon_lr == pytest.approx(0.002, rel=0.05)


def test_the_rate_follows_the_initial_score_and_the_run_length():
    def get_rate_factor(initial_map50, epochs):
        recipe = build_default_recipe(144, epochs, 16, pretrained=True)
        return adapt_recipe(recipe, initial_map50, 144, epochs, 16).muon_lr / recipe.muon_lr

    assert [get_rate_factor(score, 1) for score in (0, 0.35, 0.7, 1)] == pytest.approx([1, 0.05**0.5, 0.05, 0.05], 1e-3)
    assert [get_rate_factor(0.9, epochs) for epochs in (4, 100, 400)] == pytest.approx([0.1, 0.5, 1], 1e-3)
    coco_recipe = build_default_recipe(390, 20, 16, pretrained=True)
    assert adapt_recipe(coco_recipe, 0, 390, 20, 16) == coco_recipe
    assert adapt_recipe(Hyp(), 0.9, 144, 1, 16).warmup_bias_lr == 0
    assert [adapt_recipe(Hyp(), score, 160, 3, 16).bn_momentum for score in (0, 0.9)] == [0.1, 0.03]


def test_a_few_odd_labels_do_not_replace_trained_anchors(cli, dataset_copy, weights):
    label_file = dataset_copy.parent / "labels/train/train0000.txt"
    write_file(label_file, label_file.read_text() + "\n2 0.5 0.5 0.9 0.01\n2 0.5 0.4 0.9 0.01")
    assert "are kept" in cli("train", "--data", dataset_copy, "--weights", weights, *SHORT_RUN)
    assert "Fitted anchors" in cli(
        "train", "--data", dataset_copy, "--cfg", TINY, "--weights", "", "--img", 128, *SHORT_RUN
    )


def test_repeating_the_model_yaml_keeps_fitted_anchors(cli, data, weights):
    checkpoint = load_checkpoint(weights)
    anchors = checkpoint.weights["model.9.anchors"] * 1.25
    replace(checkpoint, weights=checkpoint.weights | {"model.9.anchors": anchors}).save(Path("fitted.pt"))
    cli("train", "--data", data, "--weights", "fitted.pt", "--cfg", TINY, *SHORT_RUN)
    assert torch.equal(load_checkpoint(LAST).weights["model.9.anchors"], anchors)


def test_frozen_rows_do_not_change(cli, data, weights):
    cli("train", "--data", data, "--weights", weights, "--freeze", 4, *SHORT_RUN)
    before, after = load_checkpoint(weights).weights, load_checkpoint(LAST).weights
    changed_rows = {int(name.split(".")[1]) for name in before if not torch.equal(before[name], after[name])}
    assert changed_rows == {4, 5, 8, 9}


def test_a_frozen_head_keeps_its_anchors(cli, data, weights):
    hyp = write_file("strict.yaml", "anchor_t: 1.1")  # few labels fit, which would otherwise refit the anchors
    cli("train", "--data", data, "--weights", weights, "--freeze", 8, 9, "--img", 32, "--hyp", hyp, *SHORT_RUN)
    assert torch.equal(*(load_checkpoint(path).weights["model.9.anchors"] for path in (weights, LAST)))


def test_random_rows_cannot_be_frozen(cli, data, weights):
    flags = ("train", "--data", data, "--freeze", 5, *SHORT_RUN)
    assert "starts from scratch" in cli(*flags, "--cfg", "yolov5n.yaml", "--img", 64, status=1)  # offline
    model = write_file("model.yaml", TINY.read_text().replace("[-1, 1, C3, [32]]", "[-1, 1, Conv, [32, 3]]", 1))
    output = cli(*flags, "--cfg", model, "--weights", weights, status=1)
    assert "rows 3 have randomly initialized" in output and "Use --freeze 0 1 2 4." in output
    assert not RUN.exists()
