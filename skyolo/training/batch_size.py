"""What fits the device's memory: the batch size of --batch-size -1, and the images that stay on a GPU."""

import os

import torch
from torch import Tensor

from models.spec import ModelSpec
from models.yolo import DetectionModel
from skyolo.training.distributed import DistributedContext
from utils.core.console import log

MEMORY_FRACTION = 0.6
PEAK_OVER_SAVED = 1.5  # the backward pass needs this many times the memory that the forward pass saves
MAX_GPU_BATCH_SIZE, MAX_CPU_BATCH_SIZE = 128, 16  # for each rank; a larger batch is no faster
MIN_BATCHES_PER_EPOCH = 8
ASSUMED_MEMORY_BYTES = 4 << 30  # where the system does not report it
MAX_IMAGE_CACHE_FRACTION = 0.5  # of a GPU's free memory
RESERVED_BYTES = 1 << 30  # for validation and the libraries' workspaces


def choose_batch_size(network: DetectionModel, imgsz: int, image_count: int, distributed: DistributedContext) -> int:
    """Return the largest batch size, summed over the ranks, that fits memory, is faster and leaves enough steps."""
    available_bytes, bytes_per_image = _get_available_bytes(distributed.device), _estimate_image_bytes(network, imgsz)
    memory_limit = int(available_bytes * MEMORY_FRACTION / bytes_per_image)
    speed_limit = MAX_GPU_BATCH_SIZE if distributed.device.type == "cuda" else MAX_CPU_BATCH_SIZE
    step_limit = max(image_count // distributed.world_size // MIN_BATCHES_PER_EPOCH, 2)
    batch_size = max(min(memory_limit, speed_limit, step_limit), 1) * distributed.world_size
    log.info(
        f"--batch-size {batch_size}: an image needs about {bytes_per_image / 1e6:.0f} MB, "
        f"and {available_bytes / 1e9:.1f} GB are available."
    )
    return batch_size


def choose_image_cache_bytes(
    spec: ModelSpec, imgsz: int, batch_size: int, precision: torch.dtype, device: torch.device
) -> int:
    """Return how many bytes of images may stay on `device`, beside steps on `batch_size` images of `imgsz` pixels."""
    if device.type != "cuda":  # other devices share the host's memory
        return 0
    # The CUDA graphs' memory and an eager step's are allocated at the same time.
    step_bytes = 2 * batch_size * _estimate_image_bytes(DetectionModel(spec), imgsz) * precision.itemsize / 4
    available_bytes = _get_available_bytes(device)
    return int(max(min(available_bytes - step_bytes - RESERVED_BYTES, available_bytes * MAX_IMAGE_CACHE_FRACTION), 0))


def _get_available_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if os.name != "posix":
        return ASSUMED_MEMORY_BYTES
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def _estimate_image_bytes(network: DetectionModel, imgsz: int) -> float:
    """Return a step's peak memory for each image, from the activations that autograd saves for a small batch."""
    probe_size, parameters = 4 * network.stride, set(network.parameters())
    images = torch.zeros(2, network.spec.ch, probe_size, probe_size)
    activations_by_address: dict[int, Tensor] = {}

    def record_activation(tensor: Tensor) -> Tensor:
        if tensor not in parameters:
            activations_by_address[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_activation, lambda tensor: tensor):
        network(images)
    saved_bytes = sum(tensor.untyped_storage().nbytes() for tensor in activations_by_address.values())
    return saved_bytes / len(images) * (imgsz / probe_size) ** 2 * PEAK_OVER_SAVED
