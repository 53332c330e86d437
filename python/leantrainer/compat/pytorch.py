"""PyTorch's private names."""

import contextlib
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from leantrainer.compat.features import Feature, private, private_name
from leantrainer.compat.rebinding import swapped

_FUSION, _REPLICAS, _LAYERS = Feature.FUSION, Feature.REPLICAS, Feature.LAYERS
_RECOVERY, _COUNTING, _PADDING = Feature.RECOVERY, Feature.COUNTING, Feature.PADDING
_PAGING, _ACCUMULATION = Feature.PAGING, Feature.ACCUMULATION

# Whether the memory-efficient attention kernel takes grouped keys and values. This is only for
# counting the memory of a GPU that may not be here. A run asks torch itself.
EFFICIENT_ATTENTION_GROUPS = bool(torch.__version__ >= "2.14")
# Later releases lend a cuBLAS handle a workspace only for the length of each product of their own.
BLAS_HANDLE_HAS_WORKSPACE = bool(torch.__version__ < "2.15.0.dev0")


def _getter(path: str, *features: Feature) -> Callable[[Any], Any]:
    return operator.attrgetter(private_name(path, *features))


tree_map_only = private(
    "torch.utils._pytree.tree_map_only", _FUSION, _COUNTING, _PADDING, _ACCUMULATION, _PAGING
)
tree_map = private("torch.utils._pytree.tree_map", _COUNTING)
tree_leaves = private(
    "torch.utils._pytree.tree_leaves", _COUNTING, _PADDING, _ACCUMULATION, _PAGING
)
tree_flatten = private("torch.utils._pytree.tree_flatten", _COUNTING)
tree_unflatten = private("torch.utils._pytree.tree_unflatten", _COUNTING)

VERSION = private_name("torch.Tensor._version", _LAYERS, _FUSION, _RECOVERY, _PADDING, _PAGING)
version_of = operator.attrgetter(VERSION)
base_of = _getter("torch.Tensor._base", _LAYERS, _RECOVERY)
make_wrapper_subclass = private("torch.Tensor._make_wrapper_subclass", _FUSION, _PAGING)
refuse_memory = private("torch._C._set_throw_on_mutable_data_ptr", _FUSION, _PAGING)
subclasses_off = private("torch._C.DisableTorchFunctionSubclass", _FUSION, _PADDING)
torch_functions_off = private("torch._C.DisableTorchFunction", _LAYERS, _FUSION, _COUNTING)
function_modes = private("torch.overrides._get_current_function_mode_stack", _LAYERS)
in_func_transform = private("torch._C._are_functorch_transforms_active", _LAYERS, _FUSION)
exclude_key = private("torch._C._SetExcludeDispatchKeyGuard", _FUSION, _PADDING)
AUTOGRAD_KEY = private("torch._C.DispatchKey.AutogradFunctionality", _FUSION, _PADDING)
DDP_SINK = private_name("torch.nn.parallel.distributed._DDPSink", _FUSION) + "Backward"

DispatchMode: Any = (
    private("torch.utils._python_dispatch.TorchDispatchMode", _COUNTING, _PADDING) or object
)
innermost_dispatch_mode = private(
    "torch.utils._python_dispatch._get_current_dispatch_mode", _PADDING
)
dispatch_modes_off = private(
    "torch.utils._python_dispatch._disable_current_modes", _LAYERS, _COUNTING, _FUSION, _PAGING
)
UNSAFE_VIEW = private("torch.ops.aten._unsafe_view.default", _COUNTING)
TO_COPY = private("torch.ops.aten._to_copy.default", _COUNTING)
schema_of = _getter("torch.ops.aten.add.Tensor._schema", _COUNTING, _RECOVERY, _PAGING)

BatchNorm = private("torch.nn.modules.batchnorm._BatchNorm", _RECOVERY, _COUNTING) or ()
RunningNorm = private("torch.nn.modules.batchnorm._NormBase", Feature.PRECISION) or ()
transient_buffers = _getter("torch.nn.Module()._non_persistent_buffers_set", _RECOVERY)
COMPILED_CALL = private_name("torch.nn.Module.compile:_compiled_call_impl", _COUNTING)
COMPILED_MODEL = "_orig_mod"  # without it, a compiled model is only compiled once more
HOOKS = [
    private_name(f"torch.nn.Module()._{kind}_hooks", _LAYERS, _RECOVERY, _COUNTING, _PADDING)
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]

REPLICATE = private_name("torch.nn.Module._replicate_for_data_parallel", _REPLICAS)
IS_REPLICA = private_name(f"torch.nn.Module.{REPLICATE}:_is_replica", _REPLICAS)
_gathering = private("torch.nn.parallel.scatter_gather", _REPLICAS)
private("torch.nn.parallel.scatter_gather.Gather.apply", _REPLICAS)


def gather_wrapped(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """DataParallel joins each output with `wrapper(its own way, device, dim, *parts)`.

    An instance's `gather` would not do: a callback is never shown the trainer's DataParallel.
    """
    apply = functools.partial(wrapper, _gathering.Gather.apply)
    return swapped(_gathering, "Gather", types.SimpleNamespace(apply=apply))


BUFFERS = private_name("torch.nn.Module()._buffers", _RECOVERY, _PADDING, _COUNTING)
PARAMETERS = private_name("torch.nn.Module()._parameters", _RECOVERY, _FUSION)
MEMBERS = [PARAMETERS, private_name("torch.nn.Module()._modules", _RECOVERY, _PADDING)]
_GLOBAL_HOOK_NAMES = [
    private_name(f"torch.nn.modules.module._global{name}", _RECOVERY, _PADDING) for name in HOOKS
]
GRADIENT_HOOKS = [
    private_name(f"torch.Tensor._{kind}_hooks", _RECOVERY)
    for kind in ("backward", "post_accumulate_grad")
]
graph_task = private(
    "torch._C._current_graph_task_id", _FUSION, _PADDING, _RECOVERY, Feature.PRECISION
)  # -1 outside backward
keeps_graph = private("torch._C._autograd._get_current_graph_task_keep_graph", _FUSION)
_storage_users = private("torch._C._storage_Use_Count", _RECOVERY, _PADDING)
_STORAGE_HANDLE = private_name("torch.UntypedStorage._cdata", _RECOVERY, _PADDING)
running_node = private("torch._C._current_autograd_node", _RECOVERY)
sequence_number_of = operator.methodcaller(
    private_name("torch.autograd.graph.Node._sequence_nr", _RECOVERY)
)
_SLOT = "_raw_saved_"  # how the names of a node's saved tensors begin
_will_execute = private("torch._C._will_engine_execute_node", _LAYERS, _FUSION)
# From torch 2.8. Only the fusion of layers cannot do without it.
_top_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks", _LAYERS)


def will_accumulate(node: Any) -> bool:
    """Whether the running backward pass is to add to the `.grad` of the leaf that has this node."""
    try:
        return bool(_will_execute(node))
    except RuntimeError:  # torch.autograd.grad is to return that gradient instead
        return False


def is_wanted(node: Any) -> bool:
    """Whether the running backward pass has a use for a gradient that is sent to this node."""
    try:
        return node is not None and bool(_will_execute(node))
    except RuntimeError:
        return True


def is_compiled_module(module: torch.nn.Module) -> bool:
    """Whether it is a compiled module, or its call or its `forward` has been compiled."""
    own = vars(module)
    forwards = own.get("forward"), getattr(type(module), "forward", None)
    is_replaced = any(hasattr(forward, "_torchdynamo_orig_callable") for forward in forwards)
    return is_replaced or own.get(COMPILED_CALL) is not None


def has_alias(tensor: torch.Tensor, known: int = 1) -> bool:
    """Whether an array, or a tensor beyond the `known` number, shares its memory."""
    # The storage's own Python object is a user too.
    return bool(_storage_users(getattr(tensor.untyped_storage(), _STORAGE_HANDLE)) > known + 1)


def global_hooks() -> Iterator[Any]:
    for name in _GLOBAL_HOOK_NAMES:
        yield from getattr(torch.nn.modules.module, name, {}).values()


def gradient_hook_tables(tensor: torch.Tensor) -> list[dict[int, Any]]:
    return [table for name in GRADIENT_HOOKS if (table := getattr(tensor, name, None))]


def gradient_hooks(tensors: list[torch.Tensor]) -> list[Any]:
    """It runs no Python for a tensor without hooks, since a step may ask about every weight."""
    each, nothing = itertools.repeat, itertools.repeat(None)
    tables = (map(getattr, tensors, each(name), nothing) for name in GRADIENT_HOOKS)
    return [hook for table in filter(None, itertools.chain(*tables)) for hook in table.values()]


def saved_tensor_hooks() -> Any:
    """The pair that autograd would use now, or None."""
    return _top_hooks(True) if _top_hooks else None


def is_in_checkpoint() -> bool:
    """Whether a checkpoint of torch's, and not a reentrant one, counts what is being saved."""
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


@functools.cache
def _slot_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith(_SLOT)]


def saved_without_hooks(node: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    """What a node of the graph holds on the device, each with the slot that takes hooks for it."""
    for name in _slot_names(node.__class__):
        with contextlib.suppress(RuntimeError):  # backward has freed them, or one has been edited
            slots = getattr(node, name)
            slots = slots if isinstance(slots, tuple) else (slots,)
            # Older releases of torch do not say, and reading a slot that has hooks would run them.
            bare = [slot for slot in slots if getattr(slot, "unpack_hook", True) is None]
            if bare and len(bare) == len(slots):  # this checks their versions, as hooks will not
                getattr(node, "saved_tensors" if name == f"{_SLOT}tensors" else name[4:], None)
            yield from ((slot, slot.data) for slot in bare if isinstance(slot.data, torch.Tensor))


@contextlib.contextmanager
def mode_paused(mode: Any) -> Iterator[None]:
    """Leaves a dispatch mode for a while, unless another has been entered since."""
    if innermost_dispatch_mode() is not mode:
        yield
        return
    mode.__exit__(None, None, None)
    try:
        yield
    finally:
        mode.__enter__()


def written_by(operation: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a dispatched operation changes in place."""
    return [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(schema_of(operation).arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]


def is_mutating(operation: Any) -> bool:
    return hasattr(operation, "overloadpacket") and bool(schema_of(operation).is_mutable)


def redispatched(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs it from a dispatch mode, beneath which `_foreach` operations count no new version."""
    with subclasses_off():
        result = operation(*args, **kwargs)
        if operation.__name__.startswith("_foreach") and is_mutating(operation):
            written = tree_leaves(written_by(operation, args, kwargs))
            torch.autograd.graph.increment_version([x for x in written if not x.is_inference()])
    return result


def is_repeatable(operation: Any) -> bool:
    """Whether an operation that fails has changed nothing, and concerns no other process."""
    is_functional = hasattr(operation, "overloadpacket") and not schema_of(operation).is_mutable
    return is_functional and "c10d" not in operation.namespace


def name_of(function: Any) -> str:
    """Of a function that `__torch_function__` is given. A property is named by its attribute."""
    name = getattr(function, "__name__", str(function))
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name
