"""Direct launches are the same as those through Triton and through torch's dispatcher."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lidarpan_ops.scatter import place_rows


def test_cached_launches_equal_tritons():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("emulate_launches.py")]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("requires_grad", [False, True])
def test_direct_call_converts_arguments_and_records_gradients(device, requires_grad):
    values = torch.arange(6.0, device=device).view(3, 2).T.requires_grad_(requires_grad)
    result = place_rows(values, torch.tensor([2, 0], device=device), np.int64(3))
    assert result.tolist() == [[1, 3, 5], [0, 0, 0], [0, 2, 4]]
    assert result.requires_grad == requires_grad
