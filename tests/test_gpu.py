"""Training on a real GPU. tests/test_graph_replay.py checks the same cases on a CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from models.checkpoints.checkpoint import load_checkpoint
from skyolo import train
from skyolo.synthetic import write_dataset
from skyolo.training import graphs
from tests.helpers import QUICK, ROOT, TINY, run_python, write_file
from tests.step_cases import (
    HEAD_CASES,
    OPTION_CASES,
    ReadOnHost,
    StepCase,
    build_run,
    list_captured_functions,
    run_steps,
)
from tests.test_training import raise_interrupt, stop_in_epoch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
CASES = {name: replace(case, precision=torch.bfloat16) for name, case in HEAD_CASES.items()} | OPTION_CASES
MAX_RELATIVE_ERROR = 0.01  # a stale input or a frozen rate gives more than ten times that
FALLBACK_MESSAGE = "Training continues without CUDA graphs"


@pytest.fixture(scope="module")
def larger_data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("larger"), {"train": 256, "val": 32}, 128, seed=3)


@pytest.fixture
def replay_graphs(monkeypatch, caplog):
    """Make `train` replay graphs, and fail if it falls back."""
    monkeypatch.setattr(graphs, "REPLAYS_GRAPHS_BY_DEFAULT", True)
    yield
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert any("with CUDA graphs" in message for message in messages), "the run did not use graphs"
    assert not [message for message in messages if FALLBACK_MESSAGE in message]


def compute_errors(actual, expected):
    return {name: float((actual[name] - expected[name]).norm() / expected[name].norm()) for name in expected}


def assert_like_eager_run(actual, run_eagerly):
    """Atomic additions can make even eager runs differ, so a large error is compared with theirs."""
    expected = run_eagerly()
    errors = compute_errors(actual, expected)
    if not all(error <= MAX_RELATIVE_ERROR for error in errors.values()):
        reruns = [compute_errors(run_eagerly(), expected) for _ in range(3)]
        noise = {name: max(rerun[name] for rerun in reruns) for name in errors}
        assert all(errors[name] <= MAX_RELATIVE_ERROR + 2 * noise[name] for name in errors), (
            f"Relative to an eager run's changes, this run's errors are {errors}; other eager runs' are {noise}. "
            f"The loss terms by batch are\n{actual['loss terms']}\nand in the eager run\n{expected['loss terms']}"
        )


@pytest.mark.parametrize("name", CASES)
def test_replayed_steps_equal_eager_steps(name, caplog):
    case = CASES[name]
    if case.precision == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        case = replace(case, precision=torch.float16)
    train_step, loader = build_run(case, GPU, replays_graphs=True)
    actual = run_steps(train_step, loader)
    assert list_captured_functions(train_step) == {"_accumulate_gradients", "_update_weights"}, caplog.text
    assert actual["weights"].any(), "no step changed the weights"
    assert_like_eager_run(actual, lambda: run_steps(*build_run(case, GPU, replays_graphs=False)))


def test_replayed_steps_never_wait_for_the_gpu():
    train_step, loader = build_run(OPTION_CASES["fp16"], GPU, replays_graphs=True)
    run_steps(train_step, loader)  # captures every shape
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_steps(train_step, loader)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("max_resident_bytes", [0, 40_000, 10**9], ids=["streamed", "partly resident", "resident"])
def test_a_busy_gpu_renders_the_cpus_images(max_resident_bytes):
    case = replace(OPTION_CASES["streamed images, mixup and copy-paste"], max_resident_bytes=max_resident_bytes)
    images_by_device = {CPU: [], GPU: []}
    for device, images in images_by_device.items():
        _, loader = build_run(case, device, replays_graphs=False)
        for batch in (batch for epoch in range(3) for batch in loader.iterate_inputs(epoch)):
            if device == GPU:
                torch.cuda._sleep(20_000_000)  # clock cycles; an early upload would overwrite the slot meanwhile
            images.append(loader.render_inputs(batch).images)
    errors = (torch.cat(images_by_device[GPU]).cpu() - torch.cat(images_by_device[CPU])).abs().mean((1, 2, 3))
    assert errors.max() < 1e-3, f"the mean error of each image, in 0-1: {errors}"


class SynchronizeDevice(nn.Module):
    """Unlike `ReadOnHost`, which PyTorch refuses in time, this makes CUDA invalidate the capture."""

    def forward(self, features):
        torch.cuda.synchronize()
        return features


@pytest.mark.parametrize("layer_class", [ReadOnHost, SynchronizeDevice])
def test_training_continues_after_a_failed_capture(layer_class, caplog):
    def run_with_layer(layer, replays_graphs):
        train_step, loader = build_run(StepCase(), GPU, replays_graphs)
        train_step.network.model[2].act = nn.Sequential(layer, nn.Dropout(0.2))  # which needs the random generator
        torch.cuda.manual_seed(0)
        return run_steps(train_step, loader)

    actual = run_with_layer(layer_class(), replays_graphs=True)
    assert caplog.text.count(FALLBACK_MESSAGE) == 1, caplog.text
    assert torch.cuda.current_stream() == torch.cuda.default_stream() and torch.cuda.get_sync_debug_mode() == 0
    assert_like_eager_run(actual, lambda: run_with_layer(nn.Identity(), replays_graphs=False))
    later_result = run_with_layer(nn.Identity(), replays_graphs=True)
    assert caplog.text.count(FALLBACK_MESSAGE) == 1, f"a later capture failed too: {caplog.text}"
    assert_like_eager_run(later_result, lambda: actual)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_replayed_training_learns_from_scratch(larger_data, replay_graphs, precision):
    options = {"cfg": TINY, "weights": "", "imgsz": 128, "epochs": 16, "noval": True, "noplots": True}
    run = train(data=larger_data, device=0, precision=precision, **options)
    assert run.metrics.map50 > 0.4, f"an untrained model scores under 0.01: {load_checkpoint(run.last).history}"


@pytest.mark.parametrize("cfg", ["yolov5n-faster.yaml", "yolo-drs-n.yaml", "skyolo-n.yaml"])
def test_the_shipped_models_replay_at_a_fitted_batch_size(data, replay_graphs, cfg):
    run = train(cfg=cfg, weights="", data=data, device=0, imgsz=128, epochs=2, batch_size=-1, noval=True, noplots=True)
    box_losses = np.loadtxt(run.directory / "results.csv", delimiter=",", skiprows=1)[:, 1]
    assert np.isfinite(box_losses).all() and box_losses.all()


def test_a_warm_start_and_a_teacher_replay(data, weights, replay_graphs, caplog):
    cfg = write_file("changed.yaml", TINY.read_text().replace("Detect", "LADH"))
    options = {"data": data, "device": 0, "epochs": 2, "batch_size": 4, "noval": True, "warm_start_steps": 8}
    run = train(cfg=cfg, weights=weights, teacher=weights, **options)
    assert "Warm start: 8 steps" in caplog.text and (run.directory / "train_batch0.jpg").is_file()


@pytest.mark.parametrize("replays_graphs", [False, True], ids=["eager", "replayed"])
def test_a_resumed_run_ends_with_the_uninterrupted_weights(data, monkeypatch, replays_graphs):
    monkeypatch.setattr(graphs, "REPLAYS_GRAPHS_BY_DEFAULT", replays_graphs)
    options = {"cfg": TINY, "weights": "", "data": data, "imgsz": 64, "batch_size": 4, "epochs": 4, "noplots": True}
    expected = load_checkpoint(train(**options, device=0).last)
    stop_in_epoch(monkeypatch, 2, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(**options, device=0, name="interrupted")
    actual = load_checkpoint(train(resume="runs/train/interrupted").last)
    histories = f"resumed: {actual.history}\nuninterrupted: {expected.history}"
    torch.testing.assert_close(
        actual.weights, expected.weights, rtol=0, atol=0, msg=lambda text: f"{text}\n{histories}"
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL and --sync-bn need two GPUs")
@pytest.mark.parametrize("flag", ["--sync-bn", "--compile"])
def test_two_gpus_train(data, flag):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    output = run_python(*launcher, ROOT / "train.py", *QUICK, "--data", data, "--epochs", 3, flag)
    assert "Training on cuda:0" in output and FALLBACK_MESSAGE not in output, output
