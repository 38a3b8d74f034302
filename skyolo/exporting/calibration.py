"""The images from which INT8 quantization measures the range of each activation."""

import numpy as np

from models.checkpoints.info import ModelInfo
from skyolo.inference.backends.base import to_float_input
from skyolo.inference.letterbox import letterbox_image
from skyolo.training.image_cache import TrainingImages
from skyolo.training.scales import ScalePlanner
from utils.core.types import Array, Size
from utils.datasets.config import Dataset
from utils.datasets.split import read_split
from utils.transforms.image import round_up

MAX_CALIBRATION_IMAGES = 128


def load_calibration_batches(dataset: Dataset, info: ModelInfo, size: Size, batch_size: int) -> list[Array]:
    """Return (batch_size, channels, height, width) float32 batches in 0-1, of images spread over the train split.

    They are scaled and cropped as in training, at the GSD of `info` if it has one, and padded to `size`.
    """
    split = read_split(dataset, "train", info.band_config).require_usable()
    scaled = ScalePlanner(dataset, split.samples, max(size)).scale_samples(info.gsd, keeps_long_objects=True)
    images = TrainingImages(scaled.samples, scaled.scales, info.band_config, cache=None)
    image_count = round_up(min(len(images), MAX_CALIBRATION_IMAGES), batch_size)
    batches = []
    for indices in np.linspace(0, len(images) - 1, image_count).astype(int).reshape(-1, batch_size):
        canvases = np.stack([letterbox_image(images.read_image(index), size) for index in indices])
        batches.append(to_float_input(canvases))
    return batches
