"""Two gloo processes on loopback, under DDP and FSDP2, train to the weights that one process reaches."""

import datetime
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import seqfuse

RANKS = 2


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = seqfuse.nn.LSTM(6, 12, 2, batch_first=True, bidirectional=True)
        self.gru = seqfuse.accelerate(torch.nn.GRU(24, 12, batch_first=True))

    def forward(self, input, lengths):
        return self.gru(self.lstm(input, lengths=lengths)[0])[0]


def train(model, rows):
    optimizer, generator = torch.optim.SGD(model.parameters(), lr=1.0), torch.Generator().manual_seed(1)
    for _ in range(3):
        input, target = torch.randn(4, 5, 6, generator=generator), torch.randn(4, 5, 12, generator=generator)
        optimizer.zero_grad()
        (model(input[rows], [5, 2, 0, 4][rows]) - target[rows]).square().mean().backward()
        optimizer.step()


def work(rank, folder):
    from torch.distributed.fsdp import fully_shard

    patience = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, RANKS, rank)
    replicated, sharded, rows = Tagger(), Tagger(), slice(2 * rank, 2 * rank + 2)
    train(torch.nn.parallel.DistributedDataParallel(replicated), rows)
    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    for module in sharded.lstm, sharded:
        fully_shard(module, mesh=mesh)
    train(sharded, rows)
    whole = {name: shard.full_tensor() for name, shard in sharded.state_dict().items()}
    torch.save({"DDP": replicated.state_dict(), "FSDP2": whole}, f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
def test_ddp_and_fsdp2_match_one_process(tmp_path):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    workers = [subprocess.Popen([sys.executable, __file__, str(r), tmp_path], env=environment) for r in range(RANKS)]
    try:
        model = Tagger()
        train(model, slice(None))
        assert [worker.wait(300) for worker in workers] == [0] * RANKS
    finally:
        for worker in workers:
            worker.kill()
    assert not torch.allclose(model.lstm.weight_hh_l0, Tagger().lstm.weight_hh_l0, atol=1e-5)
    for rank in range(RANKS):
        expected = dict.fromkeys(("DDP", "FSDP2"), model.state_dict())
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-5, atol=1e-7)


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
