"""The device to compute on, and its precision."""

import torch

from vqa.errors import UserError
from vqa.options import Device, Precision


def choose_device(request: Device) -> torch.device:
    if request == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if request == "cuda" and not torch.cuda.is_available():
        raise UserError("--device cuda: PyTorch finds no CUDA device. Use --device cpu.")
    return torch.device(request)


def choose_precision(device: torch.device, request: Precision) -> Precision:
    """Resolve "auto" to bf16 where the hardware has it. Emulated bf16 is slow."""
    if request != "auto":
        return request
    return "bf16" if _has_bf16(device) else "float32"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    enabled = choose_precision(device, precision) == "bf16"
    return torch.autocast(device.type, dtype=torch.bfloat16, enabled=enabled)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
