"""Choosing the dtype of the network's arithmetic."""

import torch

from utils.core.runtime import BF16_SWITCH, read_switch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_bf16_instructions() -> bool:
    """Return whether this CPU has AVX-512 BF16 or AMX. Without them, bf16 is slower than fp32."""
    has_instructions = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return read_switch(BF16_SWITCH, has_instructions and torch.backends.mkldnn.is_available())  # oneDNN uses them


def resolve_precision(precision: str, device: torch.device, is_training: bool) -> str:
    """Return the key of DTYPES that --precision selects on `device`."""
    if precision != "auto":
        return precision
    if device.type == "cpu" and has_bf16_instructions():
        return "bf16"
    if device.type != "cuda":
        return "fp32"
    # Gradients need bf16's range, where the GPU has it. Inference gains more from fp16's three extra bits.
    return "bf16" if is_training and torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
