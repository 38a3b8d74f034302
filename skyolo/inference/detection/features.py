"""--visualize: each layer's feature maps."""

from pathlib import Path

import torch
from torch import Tensor, nn

from skyolo.inference.backends.pytorch import load_network_backend
from utils.core.types import Array
from utils.visualization.charts import plot_feature_maps


def plot_features(output_directory: Path, weights: str, pixels: Array) -> None:
    """Save each layer's feature maps for (height, width, channels) uint8 `pixels` to `output_directory`."""
    backend = load_network_backend(weights, "cpu")  # a separate copy, because other threads are running the pipeline's
    outputs: dict[nn.Module, Tensor] = {}
    layers = list(backend.network.model)[:-1]  # all but the head
    for layer in layers:
        layer.register_forward_hook(lambda module, _, output: outputs.update({module: output}))
    with torch.inference_mode():
        backend.network.extract_features(backend.convert_pixels(pixels[None]))
    for index, (layer, layer_spec) in enumerate(zip(layers, backend.network.spec.rows, strict=False)):
        layer_name = layer_spec.layer.rpartition(".")[2]
        plot_feature_maps(output_directory / f"stage{index}_{layer_name}_features.png", outputs[layer][0].numpy())
