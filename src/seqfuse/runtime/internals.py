"""Every private name of torch's that seqfuse uses, as `internals.name`.

Each is looked up when it is first needed, so a torch that has renamed one still imports seqfuse. Where a public
function does the same job, if more slowly, it stands in.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

DYNAMO, DYNAMO_CONFIG, DYNAMO_RULES = "torch._dynamo", "torch._dynamo.config", "torch._dynamo.trace_rules"
DYNAMO_FRAMES = "torch._dynamo.eval_frame"

handle = operator.attrgetter("_cdata")  # a tensor's address in torch's C++
version = operator.attrgetter("_version")  # how often a tensor was written in place

_PATHS = {
    # Modes and switches
    "any_autocast": "_C._is_any_autocast_enabled",
    "no_autocast": "_C._DisableAutocast",
    "transforms_active": "_C._are_functorch_transforms_active",
    "tracing_state": "_C._get_tracing_state",
    "dispatch_modes": "_C._len_torch_dispatch_stack",
    "cudnn_enabled": "_C._get_cudnn_enabled",
    "fp32_precision": "_C._get_fp32_precision_getter",
    "exclude_dispatch_key": "_C._SetExcludeDispatchKeyGuard",
    "DispatchKey": "_C.DispatchKey",
    "graph_is_kept": "_C._autograd._get_current_graph_task_keep_graph",
    # Tracing
    "graph_task": "_C._current_graph_task_id",
    "TorchDispatchMode": "utils._python_dispatch.TorchDispatchMode",
    "no_torch_function": "_C._disabled_torch_function_impl",
    "no_torch_functions": "_C.DisableTorchFunction",
    "no_dispatch_modes": "utils._python_dispatch._disable_current_modes",
    "no_python_dispatch": "_C._DisableTorchDispatch",
    "HigherOrderOperator": "_ops.HigherOrderOperator",
    "function_modes": "_C._len_torch_function_stack",
    "forbid_address": "_C._set_throw_on_mutable_data_ptr",
    "wrapper_subclass": "Tensor._make_wrapper_subclass",
    "saved_tensors_hooks": "_C._autograd._top_saved_tensors_default_hooks",
    # Tensors
    "add_each": "_foreach_add_",
    "TensorGuards": "_C._dynamo.guards.TensorGuards",
    "empty_on_cpu": "_C._dynamo.guards._empty_strided_cpu",
    "empty_on_gpu": "_C._dynamo.guards._empty_strided_cuda",
    "is_batched": "_C._functorch.is_legacy_batchedtensor",
    "is_wrapped": "_C._functorch.is_functorch_wrapped_tensor",
    "is_symbolic_zero": "Tensor._is_zerotensor",
    "nested_sizes": "Tensor._nested_tensor_size",
    "nested_from_padded": "_nested_from_padded",
    # The process
    "library_file": "_C.__file__",
    "current_device": "_C._cuda_getDevice",
    "current_stream": "_C._cuda_getCurrentRawStream",
    # Kernels
    "flatten_for_cudnn": "_cudnn_rnn_flatten_weight",
    "cudnn_rnn": "_cudnn_rnn",
    "concatenated": "_C._nn.flatten_dense_tensors",
    "native_attention": "_native_multi_head_attention",
    "attention_choice": "_fused_sdp_choice",
    "cpu_attention": "_scaled_dot_product_flash_attention_for_cpu",
    "cpu_attention_backward": "ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default",
    "cudnn_attention": "_scaled_dot_product_cudnn_attention",
    "cudnn_attention_backward": "ops.aten._scaled_dot_product_cudnn_attention_backward.default",
    "flash_attention": "_scaled_dot_product_flash_attention",
    "flash_attention_backward": "ops.aten._scaled_dot_product_flash_attention_backward.default",
    "efficient_attention": "_scaled_dot_product_efficient_attention",
    "efficient_attention_backward": "ops.aten._scaled_dot_product_efficient_attention_backward.default",
}


def _empty(device: str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


_PUBLIC: dict[str, Callable[..., Any]] = {
    "any_autocast": lambda: torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
    "cudnn_enabled": lambda: torch.backends.cudnn.enabled,
    "tracing_state": torch.jit.is_tracing,
    "graph_is_kept": lambda: True,
    "empty_on_cpu": functools.partial(_empty, "cpu"),
    "empty_on_gpu": functools.partial(_empty, "cuda"),
    "current_device": torch.cuda.current_device,
    "current_stream": lambda device: torch.cuda.current_stream(device).cuda_stream,
}


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found: Any = functools.reduce(getattr, _PATHS[name].split("."), torch)
    except AttributeError:
        if name not in _PUBLIC:
            raise RuntimeError(f"seqfuse needs torch.{_PATHS[name]}, which torch {torch.__version__} lacks") from None
        found = _PUBLIC[name]
    globals()[name] = found
    return found


def release_saved(ctx: Any) -> None:
    """Unless the graph is retained, autograd lets go of a function's saved tensors now and not after its `backward`."""
    if release := getattr(ctx, "maybe_clear_saved_tensors", None):
        release()


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_exporting() -> bool:
    """In torch 2.11, dynamo takes `torch.compiler.is_exporting()` for true whenever it traces."""
    return torch.compiler._is_exporting_flag


def schema(operator: Any) -> Any:
    return operator._schema


def gradient_metadata(node: Any) -> Any:
    """The shape and dtype of each result of an autograd node's forward pass."""
    return node._input_metadata


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


def has_kernel(operator: Any, key: Any) -> bool:
    """In the dispatcher. The operator's own method also counts the decompositions in Python that dynamo brings."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def decomposed(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`operator.decompose` would prefer a Python version, of which there are more once dynamo is imported."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def _autograd_keys() -> Any:
    key, keys = torch._C.DispatchKey, torch._C.DispatchKeySet
    return (
        keys(key.AutogradFunctionality)
        | keys(key.AutogradOther)
        | keys(key.AutogradNestedTensor)
        | keys(key.ADInplaceOrView)
        | keys(key.ZeroTensor)
    )


def below_autograd() -> Any:
    """A context in which a dispatch mode sees operators before torch takes them apart. The grad mode stays."""
    return torch._C._ExcludeDispatchKeyGuard(_autograd_keys())


Autocast = tuple[tuple[str, torch.dtype], ...]  # the device types for which it is on


def autocast_now() -> Autocast:
    devices = ("cpu", "cuda") if torch._C._is_any_autocast_enabled() else ()
    return tuple((device, torch.get_autocast_dtype(device)) for device in devices if torch.is_autocast_enabled(device))


def autocast_of_caller() -> Autocast:
    """Inside a dispatch mode, where autocast reads as off."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        return autocast_now()


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """`torch.utils.swap_tensors`, also where somebody holds a weak reference, as `nn.LSTM` does of its weights."""
    torch._C._swap_tensor_impl(tensor, other)  # type: ignore[attr-defined]
    tensor.__class__, other.__class__, tensor.__dict__ = type(other), type(tensor), {}


def materialized(causal_bias: Any, device: torch.device) -> torch.Tensor:
    return causal_bias._materialize(device)


def allow_rnn_by_default() -> None:
    """An assignment to dynamo's `allow_rnn` would hold for this thread only, and would overrule a user who said no."""
    sys.modules[DYNAMO_CONFIG]._config["allow_rnn"].default = True


def swap_stance(stance: Any) -> Any:
    """Sets one that this function gave, or for None "force_eager". Gives None if dynamo is still being imported."""
    frames: Any = sys.modules[DYNAMO_FRAMES]
    if (before := getattr(frames, "_stance", None)) is not None:
        frames._stance = stance or frames.DynamoStance("force_eager")
    return before


def break_graphs_at_unpacking() -> None:
    """As later versions of torch do. Torch 2.11 tries to trace `pad_packed_sequence`, and fails."""
    rules, name = sys.modules[DYNAMO_RULES], "torch.nn.utils.rnn.pad_packed_sequence"
    if torch.__version__ < "2.13" and name not in rules.manual_torch_name_rule_map:
        rules.manual_torch_name_rule_map[name] = rules.SkipFunctionVariable
        rules.get_torch_obj_rule_map.cache_clear()


def _aten(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


_taken_over: set[str] = set()


@functools.cache
def composite_kernel(name: str) -> Callable[..., Any]:
    """torch's own kernel of a composite operator such as "lstm.input", whatever has been registered over it.

    `torch.library.get_kernel` would hold the GIL while it runs, and knows nothing of the decompositions in Python that
    torch's compilers prefer.
    """
    operator, keys, is_on = _aten(name), torch._C.DispatchKey, torch._C._dispatch_tls_is_dispatch_key_included
    native, in_python = functools.partial(operator._op_dk, keys.CompositeImplicitAutograd), keys.PythonDispatcher
    public = getattr(torch, name.partition(".")[0])  # which parses its arguments faster

    def kernel(*arguments: Any) -> Any:
        if name not in _taken_over:
            return public(*arguments)
        return (operator.decompose if is_on(in_python) else native)(*arguments)

    return kernel


def register_over_composite(library: torch.library.Library, name: str, kernel: Callable[..., Any]) -> None:
    """Send a composite operator's calls on CPUs and CUDA devices to `kernel`.

    Inference mode skips autograd's keys. A kernel under the device's own key would stop the exporters from decomposing
    the operator, so those calls are caught just before it, at a key that all devices share.
    """
    operator, here = _aten(name), torch._C.DispatchKey.BackendSelect

    @skip_dynamo
    def select(keys: Any, input: torch.Tensor, *rest: Any) -> Any:
        if input.is_cpu or input.is_cuda or input.is_meta:
            return kernel(input, *rest)
        return operator.redispatch(keys.remove(here), input, *rest)

    _taken_over.add(name)
    library.impl(name, kernel, "AutogradCPU")
    library.impl(name, kernel, "AutogradCUDA")
    library.impl(name, select, "BackendSelect", with_keyset=True)


def unregister(library: torch.library.Library, names: Iterable[str]) -> None:
    """Take back a library's kernels for these operators of torch's, and make its compilers forget them too."""
    library._destroy()
    for name in names:
        _aten(name)._dispatch_cache.clear()
        _taken_over.discard(name)


def constant_result(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its import of dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def skip_dynamo(function: Function) -> Function:
    """`torch.compiler.disable`, without its import of dynamo and its cost on each call.

    The backward pass of an eager call needs it: compiled code may start that pass, and dynamo would follow it in.
    """
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except AttributeError:
        return torch.compiler.disable(function)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


@constant_result
def may_break_graph() -> bool:
    """While dynamo traces: is this neither an export nor `fullgraph=True`?"""
    tracer = sys.modules[DYNAMO + ".symbolic_convert"].InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.export)
