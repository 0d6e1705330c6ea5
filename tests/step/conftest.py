import contextlib

import pytest
import torch
from support import gpus


@pytest.fixture
def device(device):
    """Where Triton's kernels run: on the GPU, or without one in the interpreter, planned as for an H100."""
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off")
    with gpus.planning_for(gpus.H100) if device == "cpu" else contextlib.nullcontext():
        yield device
