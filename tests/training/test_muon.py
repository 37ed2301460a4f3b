import pytest
import torch

from qkov.training.muon import Muon


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_steps_match_torchs_muon(dtype):
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(24, 8), (24, 8), (8, 24), (24, 8), (8, 8)]]
    ours, theirs = ([matrix.clone() for matrix in start] for _ in range(2))
    optimisers = Muon(ours, 0.02, dtype), torch.optim.Muon(theirs, 0.02, weight_decay=0.15)
    optimisers[0].param_groups[0]["weight_decay"] = 0.15
    for step in range(4):
        for pair in zip(ours, theirs, strict=True):
            pair[0].grad = pair[1].grad = step * torch.randn_like(pair[0])
        for optimiser in optimisers:
            optimiser.step()
    for before, got, expected in zip(start, ours, theirs, strict=True):
        assert (got - expected).norm() < 0.03 * (expected - before).norm()  # bfloat16's rounding
