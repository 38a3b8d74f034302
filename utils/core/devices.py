"""Choosing the torch device."""

import torch

from utils.core.errors import SkyoloError


def select_device(
    name: str | int | torch.device | None, local_rank: int | None = None, local_process_count: int = 1
) -> torch.device:
    """Return the device of this process.

    Args:
        name: '', 'cpu', 'mps', 'cuda', a GPU index or, under torchrun, a comma-separated index for each local rank.
        local_rank: This process's index on its machine under torchrun, else None. '' and 'cuda' select that GPU.
        local_process_count: The number of processes on this machine. Each needs a GPU of its own.
    """
    text = str("" if name is None else name).lower().replace("cuda:", "").replace(" ", "")
    if text == "cpu" or (not text and not torch.cuda.is_available()):
        return torch.device("cpu")
    if text == "mps":
        if not torch.backends.mps.is_available():
            raise SkyoloError("--device mps: PyTorch finds no Apple GPU on this machine. Use --device cpu.")
        return torch.device("mps")
    gpu_count, is_automatic = torch.cuda.device_count(), text in ("", "cuda")
    entries = [str(local_rank or 0)] if is_automatic else text.split(",")
    if is_automatic and 0 < gpu_count < local_process_count:
        raise SkyoloError(
            f"This machine has {gpu_count} usable GPU(s) for {local_process_count} processes. "
            f"Use torchrun --nproc-per-node {gpu_count}, or --device cpu."
        )
    if not all(entry.isdecimal() for entry in entries):
        raise SkyoloError(f"--device takes cpu, cuda, mps or a GPU index such as 0, got '{name}'.")
    if any(int(entry) >= gpu_count for entry in entries):
        raise SkyoloError(
            f"--device {name}: this machine has {gpu_count} usable GPU(s). Use --device cpu or a GPU index."
        )
    indices = [int(entry) for entry in entries]
    if len(indices) > 1 and local_rank is None:
        raise SkyoloError(
            f"--device {name}: one process drives one GPU. Train with torchrun --nproc-per-node {len(indices)} "
            "train.py ..., or spread detection with --scheduler."
        )
    if not is_automatic and len(set(indices[:local_process_count])) < local_process_count:
        raise SkyoloError(
            f"--device {name}: each of the {local_process_count} processes needs a GPU of its own. "
            f"List {local_process_count} different indices, or leave out --device."
        )
    return torch.device("cuda", indices[(local_rank or 0) % len(indices)])
