"""Higher derivatives, function transforms and checkpointing, each beside torch's layer in float64."""

import functools

import pytest
import torch
from support.layers import assert_close, assert_identical, make, outcomes, random_input, random_state, torch_twin
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import seqfuse


def beside_torch(function, layer, *tensors):
    twin = torch_twin(layer)
    assert_close(function(layer, *tensors), function(twin, *(tensor.cpu().double() for tensor in tensors)))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_gradient_penalty(device, kind):
    def penalty(layer, input):
        input = input.clone().requires_grad_()
        # The second call's state depends on the same weights as the call does.
        output, _ = layer(input[2:], layer(input[:2])[1])
        slopes = torch.autograd.grad(output.square().sum(), (input, layer.weight_hh_l0), create_graph=True)
        return *slopes, *torch.autograd.grad(sum(s.square().sum() for s in slopes), (input, *layer.parameters()))

    layer = make(kind, device, num_layers=2)
    beside_torch(penalty, layer, random_input(layer))


def test_double_backward_keeps_the_masks_of_its_forward_pass(device):
    layer = make("LSTM", device, num_layers=2, bidirectional=True, dropout=0.3, recurrent_dropout=0.3)
    input = random_input(layer)
    loss = layer(input, lengths=[5, 2, 0], reset=input[..., 0] > 1)[0].square().sum()
    differentiable = torch.autograd.grad(loss, layer.parameters(), create_graph=True)
    assert_close(torch.autograd.grad(loss, layer.parameters()), differentiable)


def test_vmap_over_inputs_lengths_and_resets(device):
    layer = make("LSTM", device, bidirectional=True)
    inputs = torch.stack([random_input(layer) for _ in range(4)])
    arguments = (inputs, torch.randint(0, 6, (4, 3), device=device), inputs[..., 0] > 1)

    def call(input, lengths, reset):
        output, (h, c) = layer(input, lengths=lengths, reset=reset)
        return output, h, c

    looped = [torch.stack(parts) for parts in zip(*map(call, *arguments))]
    assert_close(torch.vmap(call)(*arguments), looped)


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout"])
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_over_an_ensemble_with_dropout(device, option, randomness):
    layer = make("GRU", device, num_layers=2, **{option: 0.5})
    input, (twice, _) = random_input(layer), torch.func.stack_module_state([layer, layer])
    (first, second), _ = torch.vmap(lambda own: torch.func.functional_call(layer, own, input), randomness=randomness)(
        twice
    )
    assert torch.allclose(first, second, atol=1e-5) == (randomness == "same")


def test_per_sample_gradients(device):
    layer = make("GRU", device)
    twin, input = torch_twin(layer), random_input(layer)

    def loss(parameters, sequence):
        return torch.func.functional_call(layer, parameters, sequence)[0].square().sum()

    ours = torch.vmap(torch.func.grad(loss), (None, 1))(dict(layer.named_parameters()), input)
    each = [torch.autograd.grad(twin(x)[0].square().sum(), twin.parameters()) for x in input.cpu().double().unbind(1)]
    assert_close(ours.values(), map(torch.stack, zip(*each)))


def test_jvp_and_dual_tensors(device):
    def directional(layer, input, tangent):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(layer(forward_ad.make_dual(input, tangent))[0])
        return *dual, *torch.func.jvp(lambda x: layer(x)[0], (input,), (tangent,))

    layer = make("LSTM", device)
    beside_torch(directional, layer, random_input(layer), random_input(layer))


def test_batched_gradients(device):
    def jacobian(layer, input):
        return torch.autograd.functional.jacobian(lambda x: layer(x)[1], input, vectorize=True)

    layer = make("GRU", device)
    beside_torch(jacobian, layer, random_input(layer))


def test_a_forced_path_refuses_a_transform():
    layer = make("GRU")
    with seqfuse.use_path("cpu"), pytest.raises(RuntimeError, match=r"cpu path cannot serve .* transform"):
        torch.vmap(layer)(random_input(layer))


def recompute_everything():
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.PREFER_RECOMPUTE)


@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": recompute_everything}],
    ids=["reentrant", "hooks", "selective"],
)
def test_checkpointing_with_dropout(device, options):
    layer = make("LSTM", device, num_layers=2, bidirectional=True, dropout=0.3, recurrent_dropout=0.3)
    input, found = random_input(layer).requires_grad_(), []
    for run in lambda function, x: function(x), functools.partial(checkpoint, **options):
        torch.manual_seed(0)
        run(lambda x: layer(x)[0], input).square().sum().backward()
        found.append([leaf.grad for leaf in (input, *layer.parameters())])
        layer.zero_grad()
        input.grad = None
    assert_identical(*found)


def test_saved_tensors_may_come_back_with_other_strides(device):
    layer = make("LSTM", device, num_layers=2)
    input, hx = random_input(layer), random_state(layer)
    expected = outcomes(layer, input, hx)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: torch.stack([t, t], -1).detach(), lambda t: t[..., 0]):
        assert_identical(outcomes(layer, input, hx), expected)
