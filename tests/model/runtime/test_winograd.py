import os
import subprocess
import sys

import pytest
import torch

from gaitdef.model.network.layers import Block, ConvUnit, average_sixth_powers
from gaitdef.model.network.presets import ACFEM, MSFEM, PRESETS
from gaitdef.model.runtime.runner import average_sixth_powers_on_cpu, average_sixth_powers_on_gpu
from gaitdef.model.runtime.winograd import ScratchBuffer, WinogradBlock, WinogradUnit


def build_folded_block(branches, *, summed=False):
    torch.manual_seed(0)
    block = Block(16, 20, branches, norm=True, summed=summed).eval()
    for unit in block.values():
        unit.norm.running_mean.normal_()
        unit.fold()
    return block


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("branches", [ACFEM, MSFEM, PRESETS["swift"].silhouette.branches])
@pytest.mark.parametrize("size", [(1, 4, 4), (2, 32, 11), (11, 5, 22)])
@torch.no_grad()
def test_the_winograd_block_matches_the_reference(branches, size, summed):
    block = build_folded_block(branches, summed=summed)
    fast, x = WinogradBlock(block, ScratchBuffer()), torch.randn(1, *size, 16)
    valid = (torch.arange(size[0]) % 6 != 5).float().view(1, -1, 1, 1, 1)  # with a gap between two walks
    assert any(isinstance(unit, WinogradUnit) for unit in fast.values())
    assert all(isinstance(unit, ConvUnit) for unit in block.values())
    torch.testing.assert_close(fast(x, valid), block(x, valid), atol=2e-4, rtol=0)


@torch.no_grad()
def test_growing_the_scratch_buffer_preserves_earlier_results():
    block = build_folded_block(ACFEM)
    fast = WinogradBlock(block, ScratchBuffer())
    inputs = [(torch.randn(1, steps, 8, 8, 16), torch.ones(1, steps, 1, 1, 1)) for steps in (2, 9, 3)]
    torch.testing.assert_close([fast(*x) for x in inputs], [block(*x) for x in inputs], atol=2e-4, rtol=0)


@pytest.mark.parametrize("fast", [average_sixth_powers_on_cpu, average_sixth_powers_on_gpu])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_fast_sixth_powers_match_the_reference(fast, dtype):
    torch.manual_seed(0)
    x = (8 * torch.randn(1, 3, 5, 11, 20)).to(dtype)  # its sixth powers overflow float16
    x[0, 0] = -1
    torch.testing.assert_close(fast(x.clone()), average_sixth_powers(x), atol=0, rtol=0.01)


def test_kernels_respect_omp_num_threads():
    script = """
import numba, torch
from gaitdef.model.network.layers import ConvUnit
from gaitdef.model.runtime.winograd import ScratchBuffer, WinogradUnit
torch.set_grad_enabled(False)
WinogradUnit(ConvUnit(4, 4, ((3, 3, 3),), False), ScratchBuffer())(torch.zeros(1, 2, 4, 4, 4), torch.eye(2))
print(torch.get_num_threads(), numba.get_num_threads())
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert output.split() == [b"1", b"1"]
