"""Whether qkov can work on a device."""

import torch

from qkov.errors import InputError


def usable_device(device: str | torch.device) -> torch.device:
    try:
        probe = torch.zeros(1, dtype=torch.float64, device=device)  # Gram matrices need float64
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"Cannot use the device {device!r}: {reason:.120}") from error
