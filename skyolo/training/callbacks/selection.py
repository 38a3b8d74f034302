"""Which callbacks a run has."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path

from skyolo.jobs import load_plugin
from skyolo.options.train import TrainOptions
from skyolo.training.callbacks.base import REGISTERED_ATTRIBUTE, Callback
from skyolo.training.callbacks.trackers import MlflowCallback, TensorBoardCallback
from utils.core.errors import SkyoloError, get_first_line


def create_callbacks(options: TrainOptions, user_callbacks: Iterable[Callback] | None) -> list[Callback]:
    """Return the built-in callbacks that apply, then those of the --plugin files, then `user_callbacks`."""
    user_list = [user_callbacks] if isinstance(user_callbacks, Callback | type) else list(user_callbacks or ())
    for callback in user_list:
        if not isinstance(callback, Callback):
            raise SkyoloError(f"callbacks takes instances of skyolo.Callback, as in [MyCallback()], got {callback!r}.")
    callbacks: list[Callback] = []
    if importlib.util.find_spec("tensorboard"):
        callbacks.append(TensorBoardCallback())
    if options.mlflow:
        callbacks.append(MlflowCallback())
    for path in dict.fromkeys(Path(name).expanduser().resolve() for name in options.plugin):
        callbacks += _create_plugin_callbacks(path)
    return callbacks + user_list


def _create_plugin_callbacks(path: Path) -> list[Callback]:
    classes = dict.fromkeys(value for value in vars(load_plugin(path)).values() if isinstance(value, type))
    try:
        return [callback_class() for callback_class in classes if REGISTERED_ATTRIBUTE in vars(callback_class)]
    except Exception as error:
        raise SkyoloError(f"{path}: a registered callback cannot be created: {get_first_line(error)}") from error
