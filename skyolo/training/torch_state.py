"""PyTorch's process-wide state during a run. `train()` returns it to the caller as it found it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def isolate_torch_state(device: torch.device) -> Iterator[None]:
    """Make cuDNN deterministic and enable gradients; on exit, restore both and the random state that `device` uses."""
    # Not cudnn.flags(): it also overwrites the TF32 setting, and raises if the caller has set fp32_precision.
    cudnn = torch.backends.cudnn
    previous_flags = cudnn.deterministic, cudnn.benchmark
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type), torch.enable_grad():
        cudnn.deterministic, cudnn.benchmark = True, False
        try:
            yield
        finally:
            cudnn.deterministic, cudnn.benchmark = previous_flags


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU's generator and `device`'s. `torch.manual_seed` would also reseed every other GPU."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
