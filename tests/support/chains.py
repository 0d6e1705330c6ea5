"""Steps of several products, as cases for `scan_checks`, and holding the chain planner to one form."""

import random
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.nn import functional as F
from torch.utils import _pytree as pytree

import seqfuse
from seqfuse.backends.cuda.scan.chain import planner
from seqfuse.ops.scan import paths
from support.scan_checks import Tensors, on_path
from support.steps import planned_afresh

FORMS = ("block", "cluster", "chip")
_BATCH = 10  # calls that are checked together


def form_of(chain):
    return FORMS[2 - chain.is_clustered if chain.tilings else 0]


@contextmanager
def in_form(form, wanted=lambda chain: True):
    """Cycles take a plan of this form if they have one, however small their weights. Gives a list of them."""
    candidates, taken = planner.candidates, []

    def fitting(problem, gpu):
        chains = candidates(problem, gpu)
        if fit := [chain for chain in chains if form_of(chain) == form and wanted(chain)]:
            taken.append(problem.cycle)
        return fit or chains

    with planned_afresh(), mock.patch.multiple(planner, candidates=fitting, _LEAST_EXCHANGED=64):
        yield taken


def world(new, steps=4, batch=11, hidden=38, groups=3, classes=4):
    """Two products in a row with a layer norm between them, a third beside the first, and softmaxes of short runs."""
    latent = groups * classes
    enter, stay, leave = new.weight(3 * hidden, latent), new.weight(3 * hidden, hidden), new.weight(hidden, latent)
    gain = new.between(0.5, 1.5, 3 * hidden)

    def step(state, x):
        h, z = (torch.where(x[1][:, None], 0, part) for part in state)
        gates = F.layer_norm(x[0] + F.linear(z, enter) + F.linear(h, stay), [3 * hidden], gain)
        reset, candidate, update = gates.chunk(3, -1)
        h = torch.lerp(h, (reset.sigmoid() * candidate).tanh(), update.sigmoid())
        z = (h @ leave).unflatten(-1, (groups, classes)).softmax(-1).flatten(1)
        return (h, z), (h, z)

    return step, (new(batch, hidden), new(batch, latent)), (new(steps, batch, 3 * hidden), new.flags(steps, batch))


def attends(new, steps=3, batch=3, hidden=20, length=9, depth=6):
    """Attention over each sequence's own memory, which a convolution of the last weights steers."""
    recurrent, query, score = new.weight(2 * hidden, hidden), new.weight(hidden, depth), new(depth)
    memory, keys, filters = new(batch, length, hidden), new(batch, length, depth), new.weight(depth, 1, 5)
    padding = torch.arange(length, device=new.device) > length // 2 + new.integers(length, batch, 1)

    def step(state, x):
        h, context, weights = state
        h = (x + torch.cat([h, context], -1) @ recurrent).tanh()
        location = F.conv1d(weights[:, None], filters, padding=2).mT
        scores = ((h @ query)[:, None] + location + keys).tanh() @ score
        weights = scores.masked_fill(padding, -torch.inf).softmax(-1)
        context = (weights[:, None] @ memory)[:, 0]
        return (h, context, weights), (context, weights)

    return step, (new(batch, hidden), new(batch, hidden), new(batch, length)), new(steps, batch, hidden)


def heads(new, steps=3, batch=5, count=2, rows=3, hidden=10):
    """A matrix for each head, and several rows of each sequence that a mean ties together."""
    weight = new.weight(count, hidden, hidden)

    def step(h, x):
        h = (x + torch.einsum("bgrd,gde->bgre", h, weight)).tanh()
        return h - h.mean((1, 2), keepdim=True), h

    return step, new(batch, count, rows, hidden), new(steps, batch, count, rows, hidden)


def decodes(new, steps=9, batch=5, hidden=24, words=17):
    """Feeds its likeliest word back, and counts down. `has_run_out` is its `until`."""
    table, recurrent, head = new(words, hidden), new.weight(hidden, hidden), new.weight(words, hidden)

    def step(state, x):
        h, word, left = state
        h = (x + F.embedding(word, table) + h @ recurrent).tanh()
        word = F.linear(h, head).argmax(-1)
        return (h, word, left - 1), (h, word)

    return step, (new(batch, hidden), new.integers(words, batch), 1 + new.integers(6, batch)), new(steps, batch, hidden)


def has_run_out(state):
    return state[2] <= 0


def linear(new, steps=3, batch=9, hidden=40, middle=300):
    """Scales with its inputs, so each sequence may have a range of its own."""
    up, down = new.weight(hidden, middle), new.weight(middle, hidden)

    def step(h, x):
        h = x + (h @ up).relu() @ down
        return h, h

    return step, new(batch, hidden), new(steps, batch, hidden)


def windowed(new, steps=3, batch=9, depth=44, width=50, start=4, pitch=56, count=1):
    """For each of `count` heads, a window of a weight that lies as `nn.Linear`'s does. All around it is NaN."""
    whole = new.given(torch.full((count, width + 1, pitch), torch.nan))
    whole[:, 1:, start : start + depth] = new.weight(count, width, depth).detach()
    back = new.weight(depth, width)

    def step(h, x):
        inner = torch.einsum("bgd,ged->bge", h, whole[:, 1:, start : start + depth])
        h = (x + F.linear(inner.tanh(), back)).tanh()
        return h, h

    return step, new(batch, count, depth), new(steps, batch, count, depth)


def shortcut(new, steps=4, batch=3, hidden=24):
    """Three products in a row, and one beside them that has all that time."""
    first, second, third, beside = (new.weight(hidden, hidden) for _ in range(4))

    def step(h, x):
        h = ((((x + h @ first).tanh() @ second).tanh() @ third) * (h.sin() @ beside)).tanh()
        return h, h

    return step, new(batch, hidden), new(steps, batch, hidden)


def _bare_calls(case, form, **options):
    """Launches of the case's cycle on a GPU, for several lengths, each with its first final carry on an idle GPU."""
    runner, found = paths.runner, []

    def noting(*job):
        def run(steps, tensors):
            call = partial(runner(*job), steps, tensors)
            found.append((call, call()[0].flatten()))
            return call()

        return run

    with in_form(form), on_path("chain", "cuda"), mock.patch.object(paths, "runner", noting):
        step, init, xs = case(Tensors(torch.float32, torch.float32, "cuda", training=False), steps=9)
        for length in (1, 2, 5, 9):
            seqfuse.scan(step, init, pytree.tree_map(lambda x, length=length: x[:length], xs), **options)
    return found


def stress(calls):
    """A function that makes random calls on two streams, beside products on a third, and counts the wrong results."""
    known = [
        *_bare_calls(partial(world, batch=37, hidden=200, groups=8, classes=16), "chip"),
        *_bare_calls(partial(world, batch=70, hidden=100), "cluster"),
        *_bare_calls(partial(decodes, batch=19, hidden=96), "chip", until=has_run_out),
    ]

    def run():
        rng, streams = random.Random(0), [torch.cuda.Stream() for _ in range(3)]
        load, wrong = torch.randn(1024, 1024, device="cuda"), torch.zeros(2, dtype=torch.int64, device="cuda")
        torch.cuda.synchronize()
        for _ in range(calls // _BATCH):
            lane = rng.randrange(2)
            with torch.cuda.stream(streams[2]):
                torch.mm(load[: rng.randrange(1, 1024)], load)
            with torch.cuda.stream(streams[lane]):
                chosen = rng.choices(known, k=_BATCH)
                ours = torch.cat([call()[0].flatten() for call, _ in chosen])
                wrong[lane] += (ours != torch.cat([first for _, first in chosen])).any()
        torch.cuda.synchronize()
        return int(wrong.sum())

    return run
