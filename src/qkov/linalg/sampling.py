"""Random draws that depend on their seed alone."""

import torch

from qkov.errors import check_at_least


def seeded(seed: int) -> torch.Generator:
    """On the CPU, so that every device sees the same sample."""
    check_at_least("The seed", seed, 0)
    return torch.Generator().manual_seed(int(seed) % 2**64)
