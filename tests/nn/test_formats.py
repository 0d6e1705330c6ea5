"""Files that a release wrote must open in every later one. Add a file for a new format, and never rewrite one.

To write one: `PYTHONPATH=tests python tests/nn/test_formats.py tests/nn/formats/VERSION.pt`
"""

import pickletools
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support.layers import Doubling, assert_close, parts

import seqfuse

FILES = sorted((Path(__file__).parent / "formats").glob("*.pt"))


def modules():
    return {
        "LSTM": seqfuse.nn.LSTM(2, 3, proj_size=2, bidirectional=True, batch_first=True),
        "GRU": seqfuse.nn.GRU(2, 3, 2, bias=False, dropout=0.5, reverse=True, recurrent_dropout=0.25),
        "RNN": seqfuse.nn.RNN(2, 3, nonlinearity="relu"),
        "accelerated": seqfuse.accelerate(torch.nn.GRU(2, 3)),
        "subclass": seqfuse.accelerate(Doubling(2, 3)),
    }


def results(module, input):
    output, final = module.eval()(input)
    return [tensor.detach() for tensor in (output, *parts(final))]


@pytest.mark.parametrize("name", modules())
def test_stored_pickles_and_state_dicts(name):
    assert FILES
    for file in FILES:
        stored, fresh = torch.load(file, weights_only=False), modules()[name]
        module, state, expected = stored[name]
        fresh.load_state_dict(state)
        assert type(module) is type(fresh) and repr(module) == repr(fresh)
        for layer in module, fresh:
            assert_close(results(layer, stored["input"]), expected)


def test_a_pickle_holds_no_plan_or_kernel_of_ours(tmp_path):
    used = modules()
    for module in used.values():
        module(torch.ones(4, 2, 2))[0].sum().backward()
    torch.save(used, tmp_path / "used.pt")
    pickled = zipfile.ZipFile(tmp_path / "used.pt").read("used/data.pkl")
    names = {name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL" and "seqfuse" in name}
    assert names == {"seqfuse.nn.rnn LSTM", "seqfuse.nn.rnn GRU", "seqfuse.nn.rnn RNN", "seqfuse.convert _blank"}


if __name__ == "__main__":
    torch.manual_seed(0)
    input = torch.randn(4, 2, 2)
    stored = {name: (module, module.state_dict(), results(module, input)) for name, module in modules().items()}
    torch.save({"input": input, **stored}, sys.argv[1])
