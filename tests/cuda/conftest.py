import pytest
from support import emulator
from support.gpus import H100, planning_for

# Few multiprocessors, so that small batches already need several tiles, teams and waves.
SMALL = H100._replace(multiprocessors=10, clusters=((1, 4), (2, 2), (4, 2)))


@pytest.fixture
def device(device):
    """On the CPU, the kernels run in the emulator."""
    if device == "cuda":
        yield device
        return
    assert emulator.available, "these tests need g++"
    with planning_for(SMALL), emulator.emulating():
        yield device
