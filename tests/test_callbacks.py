"""Callbacks: the user's, a plugin's, TensorBoard's and MLflow's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from models.checkpoints.checkpoint import load_checkpoint
from skyolo import Callback, SkyoloError, train
from skyolo.training.callbacks.base import RunState
from skyolo.training.callbacks.trackers import TensorBoardCallback
from tests.helpers import QUICK, ROOT, draw_boxes, write_file
from tests.test_training import LAST, RUN, raise_interrupt, stop_in_epoch
from tests.test_training_environment import QUICK_KEYWORDS

PLUGIN = """
from pathlib import Path
from skyolo import Callback, register_callback

@register_callback
class WriteEpoch(Callback):
    def on_epoch_end(self, run):
        with (run.directory / "epochs.txt").open("a") as file:
            print(run.epoch, file=file)

class Unregistered(WriteEpoch):
    pass
"""


class RecordEvents(Callback):
    def __init__(self):
        self.events = []

    def on_train_start(self, run):
        self.events.append(("start", run.epoch, run.is_resumed))

    def on_checkpoint_save(self, run, path):
        assert len(load_checkpoint(path).history) == len(run.history)
        self.events.append((path.name, run.epoch))

    def on_epoch_end(self, run):
        self.events.append(("epoch", run.history[-1]["epoch"]))

    def on_train_end(self, run):
        self.events.append((run.status, run.epoch, run.metrics is not None))


def test_events_arrive_in_order_across_a_resume(data, monkeypatch):
    callback = RecordEvents()
    stop_in_epoch(monkeypatch, 1, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(data=data, **QUICK_KEYWORDS | {"epochs": 2}, noval=True, callbacks=[callback])
    train(resume=RUN, callbacks=[callback])
    assert callback.events == [
        *[("start", -1, False), ("last.pt", 0), ("epoch", 0), ("interrupted", 0, False)],
        *[("start", 0, True), ("best.pt", 1), ("last.pt", 1), ("epoch", 1), ("finished", 1, True)],
    ]


def test_a_failing_callback_costs_the_run_nothing(data, caplog):
    class Faulty(Callback):
        def on_checkpoint_save(self, run, path):
            run.history[-1].clear()
            raise OSError("the share is offline")

        def on_train_end(self):
            pass

    later_callback = RecordEvents()
    train(data=data, **QUICK_KEYWORDS | {"epochs": 2}, noval=True, callbacks=[Faulty(), later_callback])
    assert [row["epoch"] for row in load_checkpoint(LAST).history] == [0, 1] and len(later_callback.events) == 7
    first, second = (record.message for record in caplog.records if "Faulty" in record.message)
    assert first.startswith(f"Faulty.on_checkpoint_save raised OSError at {__file__}, line") and "offline" in first
    assert "on_train_end raised TypeError" in second


@pytest.mark.parametrize("callbacks", [[RecordEvents], [print], "mlflow", {"on_epoch_end": print}])
def test_anything_but_callback_instances_is_refused_before_the_run(data, callbacks):
    with pytest.raises(SkyoloError, match=r"instances of skyolo\.Callback"):
        train(data=data, **QUICK_KEYWORDS, callbacks=callbacks)
    assert not RUN.exists()


def test_a_plugins_callback_applies_only_to_the_runs_that_load_it(cli, data):
    flags = ("train", "--data", data, *QUICK, "--epochs", 1)
    cli(*flags, "--plugin", write_file("plugin.py", PLUGIN))
    cli(*flags)
    assert [(path, path.read_text()) for path in Path().rglob("epochs.txt")] == [(RUN / "epochs.txt", "0\n")]


def test_tensorboard_gets_values_and_images_and_forgets_repeated_epochs():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for name in ("train_batch0.jpg", "results.png"):
        write_file(RUN / name, draw_boxes((2560, 64), []))
    for losses, first_epoch in [([3.0, 2.0, 1.0], 0), ([3.0, 0.5], 1)]:
        history = [{"epoch": epoch, "train/loss": loss, "val/loss": float("nan")} for epoch, loss in enumerate(losses)]
        callback = TensorBoardCallback()
        callback.on_train_start(RunState(RUN, {}, {}, (), history[:first_epoch], is_resumed=first_epoch > 0))
        for epoch in range(first_epoch, len(history)):
            callback.on_epoch_end(RunState(RUN, {}, {}, (), history[: epoch + 1], False))
        callback.on_train_end(RunState(RUN, {}, {}, (), history, False, "finished"))
    accumulator = events.EventAccumulator(str(RUN)).Reload()
    assert accumulator.Tags()["scalars"] == ["train/loss"]
    assert [(event.step, event.value) for event in accumulator.Scalars("train/loss")] == [(0, 3), (1, 0.5)]
    assert [accumulator.Images(name)[0].width for name in ("train_batch0", "results")] == [1280, 1280]


def test_mlflow_shows_one_run_with_its_parameters_metrics_and_weights_after_a_resume(cli, data, monkeypatch):
    pytest.importorskip("alembic")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('store.db').absolute()}")
    flags = ("train", "--data", data, *QUICK, "--name", "it's a run")
    cli(*flags, "--epochs", 1, "--project", "untracked")
    assert not Path("store.db").exists()
    stop_in_epoch(monkeypatch, 1, raise_interrupt)
    cli(*flags, "--epochs", 3, "--mlflow", status=130)
    client = mlflow.MlflowClient()
    experiment_ids = [client.get_experiment_by_name("skyolo").experiment_id]
    assert [run.info.status for run in client.search_runs(experiment_ids)] == ["KILLED"]

    cli("train", "--resume", "--workers", 1)
    (run,) = client.search_runs(experiment_ids)
    weights_directory = Path("runs/train/it's a run/weights")
    history = load_checkpoint(weights_directory / "last.pt").history
    assert (run.info.status, run.data.params["epochs"], run.data.params["hyp/mosaic"]) == ("FINISHED", "3", "1.0")
    logged = [(metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "train/box_loss")]
    assert logged == [(row["epoch"], row["train/box_loss"]) for row in history] and len(logged) == 3
    assert run.data.metrics.keys() >= {"metrics/mAP_0.5-0.95", "best/map50"}
    download = client.download_artifacts(run.info.run_id, "weights/best.pt", ".")
    assert Path(download).read_bytes() == (weights_directory / "best.pt").read_bytes()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown://store")
    assert "--mlflow: cannot use the tracking store" in cli(*flags, "--mlflow", "--project", "refused", status=1)
    assert not Path("refused").exists()


def test_mlflow_is_imported_with_no_telemetry():
    """In a bare environment, because MLflow also turns its telemetry off under pytest and in CI."""
    pytest.importorskip("mlflow")
    script = (
        "import os; from skyolo.training.callbacks.trackers import _import_mlflow; mlflow = _import_mlflow(); "
        "assert mlflow.telemetry.get_telemetry_client() is None and 'MLFLOW_DISABLE_TELEMETRY' not in os.environ"
    )
    environment = {name: os.environ[name] for name in os.environ.keys() & {"PATH", "SYSTEMROOT"}}
    subprocess.run([sys.executable, "-c", script], env=environment | {"PYTHONPATH": str(ROOT)}, check=True, timeout=400)
