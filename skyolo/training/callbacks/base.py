"""The interface of a callback, and how a run calls it."""

import copy
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from utils.core.console import log
from utils.core.errors import SkyoloError, get_first_line

if TYPE_CHECKING:
    from skyolo.evaluation.report import Metrics

REGISTERED_ATTRIBUTE = "_is_registered_callback"


@dataclass(frozen=True)
class RunState:
    """What a callback is told about a training run. Each call gets a copy."""

    directory: Path
    """The run directory."""
    options: dict[str, Any]
    """The flags by keyword, as in opt.yaml."""
    hyp: dict[str, Any]
    """The hyperparameters, as in hyp.yaml."""
    names: tuple[str, ...]
    """The class names."""
    history: list[dict[str, float]]
    """The rows of results.csv, also those from before a resume. A value that an epoch lacks is NaN."""
    is_resumed: bool
    status: Literal["running", "finished", "interrupted", "failed"] = "running"
    metrics: "Metrics | None" = None
    """The final scores of best.pt, once the run has finished."""

    @property
    def epoch(self) -> int:
        """The latest finished epoch, from zero; -1 before any."""
        return len(self.history) - 1


class Callback:
    """Observes a training run. Override any of the methods.

    They are called on rank 0, on the thread that called `train`. An exception in one is logged, and training continues.
    """

    def on_train_start(self, run: RunState) -> None:
        """Called before the first epoch, and again when the run is resumed."""

    def on_checkpoint_save(self, run: RunState, path: Path) -> None:
        """Called for each checkpoint that an epoch has written, before `on_epoch_end`."""

    def on_epoch_end(self, run: RunState) -> None:
        """Called when an epoch has been validated and saved. `run.history[-1]` has its values."""

    def on_train_end(self, run: RunState) -> None:
        """Called last, also after an error or Ctrl+C; `run.status` says which."""


CallbackClass = TypeVar("CallbackClass", bound=type[Callback])


def register_callback(callback_class: CallbackClass) -> CallbackClass:
    """In a --plugin file: give each run that loads the file an instance of this `Callback` subclass."""
    if not (isinstance(callback_class, type) and issubclass(callback_class, Callback)):
        raise SkyoloError(f"register_callback takes a subclass of skyolo.Callback, got {callback_class!r}.")
    setattr(callback_class, REGISTERED_ATTRIBUTE, True)
    return callback_class


class CallbackDispatcher(AbstractContextManager["CallbackDispatcher"]):
    """Calls `callbacks` in order: `on_train_start` on entry, and `on_train_end` on exit.

    Attributes:
        metrics: The final scores, which the caller sets before it exits.
    """

    def __init__(self, callbacks: Sequence[Callback], run: RunState) -> None:
        self._callbacks, self._run = callbacks, run
        self.metrics: Metrics | None = None
        self._failed_methods: set[tuple[int, str]] = set()

    def __enter__(self) -> Self:
        self._call_all("on_train_start")
        return self

    def __exit__(self, error_type: type[BaseException] | None, *exception_info: object) -> None:
        if error_type is None:
            self._run = replace(self._run, status="finished", metrics=self.metrics)
        else:
            self._run = replace(self._run, status="failed" if issubclass(error_type, Exception) else "interrupted")
        self._call_all("on_train_end")

    def report_epoch(self, history: list[dict[str, float]], checkpoint_paths: Sequence[Path]) -> None:
        """Report the last epoch of `history`, and the checkpoints that it wrote."""
        self._run = replace(self._run, history=list(history))
        for path in checkpoint_paths:
            self._call_all("on_checkpoint_save", path)
        self._call_all("on_epoch_end")

    def _call_all(self, method_name: str, *arguments: object) -> None:
        for index, callback in enumerate(self._callbacks):
            try:
                getattr(callback, method_name)(_copy_state(self._run), *arguments)
            except Exception as error:
                if (index, method_name) not in self._failed_methods:  # it would repeat in every epoch
                    self._failed_methods.add((index, method_name))
                    frames = traceback.extract_tb(error.__traceback__)
                    location = f" at {frames[1].filename}, line {frames[1].lineno}" if len(frames) > 1 else ""
                    log.warning(
                        f"{type(callback).__name__}.{method_name} raised {type(error).__name__}{location}: "
                        f"{get_first_line(error).rstrip('.')}. The run is not affected."
                    )


def _copy_state(run: RunState) -> RunState:
    """Return a copy that a callback can change without changing the run. A deep copy of a long history is slow."""
    history = [dict(row) for row in run.history]
    return replace(run, options=copy.deepcopy(run.options), hyp=dict(run.hyp), history=history)
