"""What a CPU can prove about the training step that a GPU replays. tests/test_gpu.py has the rest."""

import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from models.checkpoints.checkpoint import load_checkpoint
from models.spec import load_spec
from skyolo import Callback, train
from skyolo.training import graphs
from skyolo.training.batch_size import choose_image_cache_bytes
from skyolo.training.distributed import DistributedContext
from skyolo.training.hyp import Hyp
from skyolo.training.image_cache import TrainingImages
from skyolo.training.loader import Loader
from skyolo.training.loggers import METRICS
from skyolo.training.step import TrainStep
from skyolo.training.trainer import Trainer
from tests.helpers import TINY, draw_boxes, generate_random_boxes, have_same_weights, make_labels, write_file
from tests.step_cases import (
    HEAD_CASES,
    OPTION_CASES,
    ReadOnHost,
    StepCase,
    build_run,
    list_captured_functions,
    run_steps,
)
from tests.test_training import LAST, raise_interrupt, stop_in_epoch
from tests.test_training_environment import QUICK_KEYWORDS
from utils.core.cuda_graphs import CaptureError
from utils.datasets.samples import Sample
from utils.io.imagery.bands import BandConfig
from utils.transforms.augmentations import AugmentationSampler
from utils.transforms.device_cache import DeviceImageCache

CPU, META = torch.device("cpu"), torch.device("meta")
CASES = HEAD_CASES | OPTION_CASES
aten = torch.ops.aten


def list_tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Tape(TorchDispatchMode):
    """Imitates a CUDA graph: it repeats the recorded operations on the same memory, with the same Python numbers."""

    def __init__(self):
        super().__init__()
        self.calls, self.initial_contents = [], {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        is_upload = operation is aten.lift_fresh.default and args[0].ndim > 0
        if is_upload or operation in (aten._local_scalar_dense.default, aten.nonzero.default):
            raise RuntimeError(f"{operation} waits for the device.")
        for storage in (tensor.untyped_storage() for tensor in list_tensors((args, kwargs))):
            if storage.data_ptr() not in self.initial_contents:
                self.initial_contents[storage.data_ptr()] = storage, storage.clone()
        result = operation(*args, **kwargs or {})
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.calls.append((operation, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))))
        return result

    def undo(self):
        for storage, content in self.initial_contents.values():
            storage.copy_(content)

    def replay(self):
        for operation, args, kwargs, result in self.calls:
            for output, new_output in zip(list_tensors(result), list_tensors(operation(*args, **kwargs)), strict=True):
                if output.data_ptr() != new_output.data_ptr():
                    output.copy_(new_output)


class TapeRecorder:
    def run_eagerly(self, function):
        function()

    def capture_function(self, function):
        tape = Tape()
        try:
            with tape:
                function()
        except RuntimeError as error:
            raise CaptureError(str(error)) from error
        finally:
            tape.undo()  # a capture runs nothing
        return tape.replay

    def wait_until_idle(self):
        pass

    def free_cached_memory(self):
        pass


@pytest.fixture(autouse=True)
def record_on_tapes(monkeypatch):
    monkeypatch.setattr(graphs, "create_recorder", lambda _: TapeRecorder())


@pytest.mark.parametrize("name", CASES)
def test_replayed_steps_equal_eager_steps(name, caplog):
    expected = run_steps(*build_run(CASES[name], CPU, replays_graphs=False), epoch_count=2)
    train_step, loader = build_run(CASES[name], CPU, replays_graphs=True)
    torch.testing.assert_close(run_steps(train_step, loader, epoch_count=2), expected, rtol=0, atol=0)
    assert list_captured_functions(train_step) == {"_accumulate_gradients", "_update_weights"}, caplog.text
    assert all(change.any() for change in expected.values())


class RefuseHostTensors(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not any(tensor.is_cpu and tensor.ndim for tensor in list_tensors(args)), f"{operation} uploads a tensor"
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("cfg", ["yolov5n-faster.yaml", "yolo-drs-n.yaml", "skyolo-n.yaml"])
def test_the_shipped_models_steps_neither_read_nor_upload(cfg, monkeypatch):
    monkeypatch.setattr(TrainStep, "scales_loss", True)  # as in fp16
    train_step, loader = build_run(StepCase(cfg=cfg, hyp_values={"nominal_batch": 1}), META, replays_graphs=True)
    names = []

    def run_checked(_, function):
        with RefuseHostTensors():  # and the meta device refuses every read
            function()
        names.append(function.func.__name__)

    monkeypatch.setattr(TapeRecorder, "run_eagerly", run_checked)
    monkeypatch.setattr(graphs, "MAX_GRAPH_COUNT", 0)
    batch = next(loader.iterate_inputs(0))
    assert train_step(batch.images, batch.targets, 0, 0).is_meta
    assert names == ["_accumulate_gradients", "_update_weights"]


def test_batches_have_few_shapes_and_upload_under_100_kb():
    rng, path = np.random.default_rng(0), write_file("a.png", draw_boxes((640, 480), []))
    label_counts = rng.geometric(1 / 8, 200)  # about as in aerial datasets: mostly a few objects, sometimes forty
    samples = [Sample(path, (640, 480), make_labels(generate_random_boxes(rng, n, 420))) for n in label_counts]
    images = TrainingImages(samples, np.ones((200, 2)), BandConfig(), None)
    sampler, distributed = AugmentationSampler(images, Hyp(), 640), DistributedContext(META)
    loader = Loader(images=images, sampler=sampler, batch_size=16, class_count=1, stride=32, distributed=distributed)
    loader.device_cache = DeviceImageCache(images, images.sizes, 64, 10**9, META)
    batches = [batch for epoch in range(4) for batch in loader.iterate_inputs(epoch)]
    uploads = [list_tensors((batch.images, batch.targets)) for batch in batches]
    assert len({tuple(tensor.shape for tensor in tensors) for tensors in uploads}) <= 4 < len(batches) / 10
    assert max(sum(tensor.nbytes for tensor in tensors) for tensors in uploads) < 100_000


class CountSteps(nn.Module):
    step_count = 0

    def forward(self, features):
        self.step_count += 1
        return features * (1 + 1 / self.step_count)


class ReplaceBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(()), persistent=False)

    def forward(self, features):
        self.gain = self.gain * 0.9
        return features * self.gain


class DrawOnHost(nn.Module):
    def forward(self, features):
        return features * (random.random() < 2)


@pytest.mark.parametrize(
    ("layer_class", "reason"),
    [
        (ReadOnHost, "waits for the device"),
        (CountSteps, "CountSteps assigns its attribute step_count"),
        (ReplaceBuffer, "ReplaceBuffer assigns its attribute gain"),
        (DrawOnHost, "random numbers on the host"),
    ],
)
def test_a_layer_that_a_graph_cannot_repeat_is_reported_and_trains_eagerly(layer_class, reason, caplog):
    results = []
    for replays_graphs in (False, True):
        train_step, loader = build_run(StepCase(), CPU, replays_graphs)
        train_step.network.model[2].act = layer_class()
        results.append(run_steps(train_step, loader, epoch_count=1))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    (message,) = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert message.startswith("Training continues without CUDA graphs") and reason in message and "\n" not in message
    assert not train_step.runner.graphs


def test_shapes_beyond_the_limit_or_the_memory_run_eagerly(monkeypatch, caplog):
    monkeypatch.setattr(graphs, "MAX_GRAPH_COUNT", 2)
    runner, total = graphs.GraphRunner(CPU, TapeRecorder(), nn.Identity()), torch.zeros(())

    def add_values(values):
        if len(values) == 5 and runner.graphs:
            raise torch.OutOfMemoryError
        total.add_(values.sum())

    for length in [1, 2, 3] * 3:
        runner.run_function(add_values, torch.full((length,), float(total) + 1))
    assert len(runner.graphs) == 2 and total == 24**3 - 1
    runner.run_function(add_values, torch.ones(5))
    assert total == 24**3 + 4 and not runner.is_enabled and "no memory for a new batch shape" in caplog.text


@pytest.fixture
def overlap_epochs(monkeypatch):
    """Finish each epoch on another thread, as on a GPU, and only after the next one has trained."""
    run_trainer, train_epoch, finish_epoch = Trainer.run, Trainer._train_epoch, Trainer._finish_epoch
    trained_epochs, condition = set(), threading.Condition()
    overlapped_epochs = []

    def run_overlapping(trainer, *arguments):
        trainer.overlaps_epochs = True
        trained_epochs.clear()
        run_trainer(trainer, *arguments)

    def train_and_notify(trainer, epoch, directory):
        try:
            return train_epoch(trainer, epoch, directory)
        finally:
            with condition:
                trained_epochs.add(epoch)
                condition.notify_all()

    def finish_late(trainer, values, *arguments):
        if (epoch := values["epoch"]) in overlapped_epochs:
            with condition:
                assert condition.wait_for(lambda: epoch + 1 in trained_epochs, 120), "the next epoch did not start"
        return finish_epoch(trainer, values, *arguments)

    def enable(*epochs):
        overlapped_epochs.extend(epochs)
        monkeypatch.setattr(graphs, "create_recorder", lambda _: None)  # a capture would wait for the other thread
        monkeypatch.setattr(Trainer, "run", run_overlapping)
        monkeypatch.setattr(Trainer, "_train_epoch", train_and_notify)
        monkeypatch.setattr(Trainer, "_finish_epoch", finish_late)

    return enable


def test_validating_and_saving_during_the_next_epoch_changes_no_result(data, overlap_epochs, monkeypatch):
    class RecordThread(Callback):
        def on_epoch_end(self, run):
            threads.append((run.epoch, threading.current_thread()))

    keywords, threads = QUICK_KEYWORDS | {"data": data, "epochs": 3}, []
    expected = train(**keywords, project="serial")
    overlap_epochs(0, 1)
    stop_in_epoch(monkeypatch, 2, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(**keywords, callbacks=[RecordThread()])
    assert threads == [(0, threading.main_thread()), (1, threading.main_thread())]
    assert len(load_checkpoint(LAST).history) == 2
    actual = train(resume=True)
    assert have_same_weights(actual.last, expected.last) and have_same_weights(actual.best, expected.best)
    assert len({Path(run.directory, "results.csv").read_text() for run in (actual, expected)}) == 1


def test_an_early_stop_trains_no_further_epoch_when_epochs_overlap(data, overlap_epochs, monkeypatch):
    monkeypatch.setattr(Trainer, "_validate", lambda self, _: dict.fromkeys(METRICS, 1 / (1 + len(self.history))))
    overlap_epochs(0)
    stop_in_epoch(monkeypatch, 3, lambda _: pytest.fail("epoch 3 started"))
    run = train(**QUICK_KEYWORDS | {"data": data, "epochs": 9, "patience": 2})
    assert [len(load_checkpoint(path).history) for path in (run.best, run.last)] == [1, 3]


def test_a_warm_start_and_a_run_with_a_teacher_are_replayed(data, weights, monkeypatch, caplog):
    cfg = write_file("changed.yaml", TINY.read_text().replace("Detect, [nc, anchors]", "LADH, [nc, anchors, 32]"))
    keywords = QUICK_KEYWORDS | {
        "data": data,
        "cfg": cfg,
        "weights": weights,
        "teacher": weights,
        "warm_start_steps": 3,
    }
    monkeypatch.setattr(graphs, "REPLAYS_GRAPHS_BY_DEFAULT", False)
    expected = train(**keywords)
    monkeypatch.setattr(graphs, "REPLAYS_GRAPHS_BY_DEFAULT", True)
    actual = train(**keywords)
    assert "with CUDA graphs" in caplog.text and "without CUDA graphs" not in caplog.text
    assert have_same_weights(actual.last, expected.last)


@pytest.mark.parametrize(("free_gigabytes", "expected_range"), [(80, (40, 40)), (12, (1, 5.9)), (6, (0, 0))])
def test_resident_images_leave_room_for_the_steps(monkeypatch, free_gigabytes, expected_range):
    """A step of yolov5s on 16 images at 640 px saves about 2.4 GB of fp16 activations."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gigabytes * 10**9, 0))
    byte_count = choose_image_cache_bytes(load_spec("yolov5s.yaml"), 640, 16, torch.float16, torch.device("cuda", 0))
    assert expected_range[0] <= byte_count / 1e9 <= expected_range[1]
