"""The callbacks that report a run to TensorBoard and to MLflow."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from skyolo.training.callbacks.base import Callback, RunState
from utils.core.console import log
from utils.core.errors import SkyoloError, get_first_line, import_optional
from utils.io.files import compute_digest

MAX_IMAGE_SIZE = 1280  # pixels; TensorBoard stores each image again, as a PNG
DEFAULT_EXPERIMENT_NAME = "skyolo"
DIRECTORY_TAG, DIGEST_TAG = "skyolo.directory", "skyolo.directory_digest"
TELEMETRY_VARIABLE = "MLFLOW_DISABLE_TELEMETRY"
MLFLOW_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
FINAL_METRIC_NAMES = ("precision", "recall", "map50", "map50_95", "best_conf_thres")


def _select_values(row: Mapping[str, float]) -> dict[str, float]:
    """Return the losses, scores and rates that a row of results.csv has."""
    return {name: value for name, value in row.items() if name != "epoch" and not math.isnan(value)}


def _list_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in directory.glob(pattern))


class TensorBoardCallback(Callback):
    """Writes each epoch's values, and the run's sample images and charts, as events in the run directory."""

    def on_train_start(self, run: RunState) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A run that resumes from an earlier checkpoint repeats epochs, whose old events must be hidden.
        self._writer = SummaryWriter(str(run.directory), purge_step=run.epoch + 1 if run.is_resumed else None)

    def on_epoch_end(self, run: RunState) -> None:
        for name, value in _select_values(run.history[-1]).items():
            self._writer.add_scalar(name, value, run.epoch)
        if run.epoch == 0:
            self._add_images(run, ["labels.jpg", "train_batch*.jpg"])

    def on_train_end(self, run: RunState) -> None:
        try:
            if run.status == "finished":
                self._add_images(run, ["val_batch*.jpg", "*.png"])
        finally:
            self._writer.close()

    def _add_images(self, run: RunState, patterns: list[str]) -> None:
        from PIL import Image

        for path in _list_files(run.directory, patterns):
            with Image.open(path) as image:
                image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
                self._writer.add_image(path.stem, np.asarray(image.convert("RGB")), run.epoch, dataformats="HWC")


class MlflowCallback(Callback):
    """Logs a run's parameters, each epoch's values, its charts and best.pt to MLflow's current tracking store.

    It connects when it is created, so that a store that cannot be used stops the job before any work.
    """

    def __init__(self) -> None:
        self._mlflow = _import_mlflow()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT_NAME
        try:
            self._client = self._mlflow.MlflowClient()
            experiment = self._client.get_experiment_by_name(name)
            self._experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(name)
        except Exception as error:  # each store raises its own types
            raise SkyoloError(
                f"--mlflow: cannot use the tracking store: {get_first_line(error).rstrip('.')}. "
                "MLFLOW_TRACKING_URI selects it."
            ) from error
        self._experiment_name, self._run_id, self._logged_epoch_count = name, "", 0

    def on_train_start(self, run: RunState) -> None:
        tracked_run = self._open_run(run)
        self._run_id = tracked_run.info.run_id
        values = run.options | {f"hyp/{name}": value for name, value in run.hyp.items()}
        # MLflow refuses to change a parameter, and a resumed run may have changed --workers or --device.
        new_names = values.keys() - tracked_run.data.params.keys()
        parameters = [self._mlflow.entities.Param(name, str(values[name])) for name in sorted(new_names)]
        self._client.log_batch(self._run_id, params=parameters)
        logged_epochs = [metric.step for metric in self._client.get_metric_history(self._run_id, "x/lr0")]
        self._logged_epoch_count = min(max(logged_epochs, default=-1) + 1, len(run.history))
        log.info(f"MLflow: run {self._run_id} of the experiment {self._experiment_name}")

    def _open_run(self, run: RunState) -> Any:
        """Return the MLflow run that last had this run directory, if the run is resumed; or else a new one."""
        directory = str(run.directory.resolve())
        tags = {DIRECTORY_TAG: directory, DIGEST_TAG: compute_digest(directory)}  # a digest needs no quoting in a query
        if run.is_resumed:
            query = f"tags.`{DIGEST_TAG}` = '{tags[DIGEST_TAG]}'"
            for tracked_run in self._client.search_runs([self._experiment_id], query, max_results=1):  # the newest
                self._client.update_run(tracked_run.info.run_id, status="RUNNING")
                return tracked_run
        return self._client.create_run(self._experiment_id, tags=tags, run_name=run.directory.name)

    def on_epoch_end(self, run: RunState) -> None:
        """Also log the epochs that a kill or a failed connection left out."""
        for epoch in range(self._logged_epoch_count, len(run.history)):
            self._log_values(_select_values(run.history[epoch]), epoch)
            self._logged_epoch_count = epoch + 1

    def on_train_end(self, run: RunState) -> None:
        try:
            self.on_epoch_end(run)
            if run.metrics:
                scores = {f"best/{name}": getattr(run.metrics, name) for name in FINAL_METRIC_NAMES}
                self._log_values({name: value for name, value in scores.items() if value is not None}, run.epoch)
            for path in _list_files(run.directory, ["*.yaml", "*.csv", "*.json", "*.png", "*.jpg"]):
                self._client.log_artifact(self._run_id, str(path))
            for path in _list_files(run.directory, ["weights/best.pt"]):
                self._client.log_artifact(self._run_id, str(path), "weights")
        finally:
            self._client.set_terminated(self._run_id, MLFLOW_STATUSES[run.status])

    def _log_values(self, values: Mapping[str, float], epoch: int) -> None:
        timestamp, create_metric = int(time.time() * 1000), self._mlflow.entities.Metric
        # On Windows, MLflow refuses a colon in a name.
        metrics = [create_metric(name.replace(":", "-"), value, timestamp, epoch) for name, value in values.items()]
        self._client.log_batch(self._run_id, metrics=metrics)


def _import_mlflow() -> ModuleType:
    """Import MLflow with its usage telemetry off, unless the user has set that variable. It decides on import."""
    if TELEMETRY_VARIABLE in os.environ:
        return import_optional("mlflow", "mlflow")
    os.environ[TELEMETRY_VARIABLE] = "true"
    try:
        return import_optional("mlflow", "mlflow")
    finally:
        del os.environ[TELEMETRY_VARIABLE]
