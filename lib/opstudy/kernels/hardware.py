"""The device properties that launch planning depends on."""

import torch
from triton import knobs
from triton.language.target_info import cuda_capability_geq, is_hip


def has_hopper_ptx(device: torch.device) -> bool:
    """Return whether kernels for `device` may use inline PTX that needs compute capability 9.0 or later."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        return not knobs.runtime.interpret and cuda_capability_geq(9)


def get_sm_count_and_shared_bytes(device: torch.device) -> tuple[int, int]:
    """Return the SM count and the shared-memory bytes per program of `device`, defaulting to H100 values."""
    properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    shared_bytes = 2**16 if is_hip() else getattr(properties, "shared_memory_per_block_optin", 232_448)
    return getattr(properties, "multi_processor_count", 132), shared_bytes
