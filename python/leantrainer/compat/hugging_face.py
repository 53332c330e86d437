"""Private names and changing habits of transformers, accelerate and kernels."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import transformers
from torch import nn
from transformers import TrainingArguments
from transformers.integrations import sdpa_attention
from transformers.trainer_pt_utils import LabelSmoother

from leantrainer.compat.features import Feature, find, private_name, unsupported_reason
from leantrainer.compat.pytorch import COMPILED_CALL, COMPILED_MODEL

_TRAINER = "transformers.Trainer"
LOAD_CHECKPOINT = private_name(f"{_TRAINER}._load_from_checkpoint", Feature.PRECISION)
AFTER_STEP = private_name(f"{_TRAINER}._maybe_log_save_evaluate", Feature.DIVERGENCE)
EVAL_SAMPLER = private_name(f"{_TRAINER}._get_eval_sampler", Feature.DATASET_ORDER)
COUNT_ITEMS = private_name(f"{_TRAINER}._get_num_items_in_batch", Feature.RECOVERY)
PREPARE_INPUTS = private_name(f"{_TRAINER}._prepare_inputs", Feature.RECOVERY)
INPUT_STEPS = (PREPARE_INPUTS, private_name(f"{_TRAINER}._prepare_input", Feature.RECOVERY))
# Only asked whether a subclass overrides them, which it cannot do once they are gone.
LOADER_PARTS = ("_get_dataloader", "_set_signature_columns_if_needed")
INIT_WEIGHTS = "_init_weights"
# Version 5 renamed it, and keeps the old name only as an alias.
_CONFIG = "PreTrainedConfig" if hasattr(transformers, "PreTrainedConfig") else "PretrainedConfig"
ModelConfig: Any = getattr(transformers, _CONFIG)
ATTENTION_NAME = private_name(
    f"transformers.{_CONFIG}._attn_implementation", Feature.RECOVERY, Feature.PADDING
)
LOSS_FUNCTION = private_name(
    "transformers.PreTrainedModel.loss_function.fset:_loss_function", Feature.ACCUMULATION
)
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"  # without it, the model checkpoints itself
_COLLECTOR = find("transformers.utils.output_capturing._active_collector")
FROM_CONFIG = private_name("transformers.PreTrainedModel._from_config", Feature.COUNTING)

_ACCELERATOR = "accelerate.Accelerator"
OPTIMIZERS = private_name(f"{_ACCELERATOR}.prepare_optimizer:_optimizers", Feature.PRECISION)
UNWRAPPED_FORWARD = private_name(
    f"{_ACCELERATOR}.prepare_model:_original_forward", Feature.PRECISION, Feature.COUNTING
)
_ADD_HOOK = "accelerate.hooks.add_hook_to_module"
DEVICE_HOOK = private_name(f"{_ADD_HOOK}:_hf_hook", Feature.COUNTING)
HOOKED_FORWARD = private_name(f"{_ADD_HOOK}:_old_forward", Feature.COUNTING)

_HUB = Feature.HUB_KERNELS
_USES_KERNELS = private_name("transformers.PreTrainedModel.use_kernels.fget:_use_kernels", _HUB)
_KERNEL_FUNCTIONS = private_name("kernels.get_kernelized_layers:_kernel_funcs", _HUB)
_KERNEL_SOURCE = private_name("kernels.get_kernelized_layers:_kernel_repo", _HUB)

# Stand-ins for the methods that PEFT's LoRA layers call. With others, they are not recognised.
LORA_HELPERS = {"_check_forward_args": lambda x: None, "_cast_input_dtype": lambda x, dtype: x}

# (module, name) of the function that leaves grouped keys to PyTorch's attention
GQA_CHOOSER = sdpa_attention, "use_gqa_in_sdpa"
SMOOTHER_TAKES_COUNT = "num_items_in_batch" in inspect.signature(LabelSmoother.__call__).parameters

_attention_wrappers: list[Callable[..., Any]] = []  # one for each of DataParallel's threads
_ATTENTION_LOCK = threading.Lock()


def forward_slot(module: nn.Module) -> str:
    """The attribute that holds a module's own forward, inside accelerate's device hook if any."""
    own = vars(module)
    return HOOKED_FORWARD if DEVICE_HOOK in own and HOOKED_FORWARD in own else "forward"


def without_hub_kernels(module: nn.Module) -> bool:
    """Gives a copied module PyTorch's own code for good. Returns whether it had a kernel.

    Otherwise each `train()` and `eval()` would look the kernels up again.
    """
    if getattr(module, "use_kernels", None) is True and (cause := unsupported_reason(_HUB)):
        raise ValueError(f"memory cannot be counted with Hub kernels: {cause}")
    own = vars(module)
    own.pop(_USES_KERNELS, None)
    parts: list[Any] = [own, *map(vars, own.get(_KERNEL_FUNCTIONS, {}).values())]
    swapped = [part for part in parts if part.pop(_KERNEL_SOURCE, None) is not None]
    for part in swapped:
        part.pop("forward", None)
    return bool(swapped)


def is_cache(value: Any) -> bool:
    # Some models have cache classes of their own that do not derive from Cache.
    return isinstance(value, transformers.Cache) or type(value).__name__.endswith("Cache")


def set_cache_as_trainer_does(config: Any) -> None:
    """Version 5's Trainer turns the model's cache off, and version 4's leaves it."""
    if field := transformers.TrainingArguments.__dataclass_fields__.get("use_cache"):
        config.use_cache = field.default


def is_cache_part(value: Any) -> bool:
    """A cache, or one of its layers."""
    is_part = type(value).__module__ == "transformers.cache_utils" or is_cache(value)
    return is_part and hasattr(value, "__dict__") and not isinstance(value, type)


def is_growing_cache(cache: Any) -> bool:
    """Whether an update makes new tensors, and leaves the old ones as they were."""
    if type(cache) is transformers.EncoderDecoderCache:
        return all(map(is_growing_cache, (cache.self_attention_cache, cache.cross_attention_cache)))
    kinds = {type(layer).__name__ for layer in getattr(cache, "layers", ())}
    is_plain = type(cache) is transformers.DynamicCache and not getattr(cache, "offloading", False)
    return is_plain and kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}


def is_compiled(model: nn.Module, args: TrainingArguments) -> bool:
    is_wrapped = hasattr(model, COMPILED_MODEL) or getattr(model, COMPILED_CALL, None) is not None
    return is_wrapped or getattr(args, "torch_compile", False)


def has_hub_kernel(module: nn.Module) -> bool:
    return "_kernel_repo" in vars(module)


def has_hub_function(module: nn.Module) -> bool:
    """Whether a kernel stands in for a global function that the module calls."""
    return any(map(has_hub_kernel, vars(module).get(_KERNEL_FUNCTIONS, {}).values()))


def function_behind(value: Any) -> Any:
    """`kernels` makes a module of each function that the Hub has kernels for."""
    if isinstance(value, nn.Module) and "forward" not in vars(value):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value


def checkpoint_repeats_hooks(layer: nn.Module) -> bool:
    """Later releases checkpoint a layer's `forward`, where earlier ones did its whole call."""
    code = getattr(type(layer).forward, "__code__", None)
    return code is None or code.co_name != "forward_with_checkpointing"


def checkpoints(module: nn.Module) -> bool:
    return bool(vars(module).get("gradient_checkpointing"))


def _recorders(parts: Iterable[nn.Module]) -> Iterator[Mapping[str, Any]]:
    """transformers 4 records a module's output in a closure around its `forward`."""
    for part in parts:
        forward: Any = vars(part).get("forward")
        code = getattr(forward, "__code__", None)
        if code is not None and "collected_outputs" in code.co_freevars:
            yield inspect.getclosurevars(forward).nonlocals


def recorded_outputs(parts: Iterable[nn.Module]) -> dict[str, Any]:
    """Where the running model gathers attentions, router logits and such. It may be empty yet."""
    if _COLLECTOR is not None:
        return _COLLECTOR.get() or {}
    return next((recorder["collected_outputs"] for recorder in _recorders(parts)), {})


def records_inner_outputs(parts: Iterable[nn.Module]) -> bool:
    """Whether it gathers anything but the layers' own outputs."""
    keys = recorded_outputs(()) or (recorder["key"] for recorder in _recorders(parts))
    return any(key != "hidden_states" for key in keys)


def attention_function(module: nn.Module) -> Any:
    """What the module's config names, if a function is registered under that name."""
    name = getattr(module.config, ATTENTION_NAME, None)
    is_registered = isinstance(name, str) and "/" not in name  # the others are Hub kernels
    return transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS.get(name) if is_registered else None


def has_plain_attention(model: nn.Module) -> bool:
    """Whether its attention goes by the mask alone. Flash attention reads positions too."""
    return getattr(model.config, ATTENTION_NAME, None) in ("sdpa", "eager", None)


def has_additive_window(model: nn.Module) -> bool:
    """Whether attention is local, under a mask that spreads a hidden row over all the keys."""
    names = (name for name, value in vars(model.config).items() if value)
    is_local = any("window" in name or "local" in name for name in names)
    return is_local and getattr(model.config, ATTENTION_NAME, None) != "sdpa"


def implies_causal_mask(module: Any, options: Mapping[str, Any]) -> bool:
    """Whether an attention function that is given no mask hides the later tokens."""
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    return bool(is_causal) and getattr(module.config, ATTENTION_NAME) == "sdpa"


def _wrapped_interface(registry: Any, *names: Any, **options: Any) -> Callable[..., Any]:
    function = type(registry).get_interface(registry, *names, **options)
    for wrapper in dict.fromkeys(_attention_wrappers):
        function = functools.partial(wrapper, function)
    return function


@contextlib.contextmanager
def wrapped_attention(wrapper: Callable[..., Any]) -> Iterator[None]:
    """Layers get `wrapper(the function that they ask for, ...)`. transformers 4 cannot ask."""
    registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    with _ATTENTION_LOCK:
        _attention_wrappers.append(wrapper)
        if hasattr(type(registry), "get_interface"):
            vars(registry)["get_interface"] = functools.partial(_wrapped_interface, registry)
    try:
        yield
    finally:
        with _ATTENTION_LOCK:
            _attention_wrappers.remove(wrapper)
            if not _attention_wrappers:
                vars(registry).pop("get_interface", None)


def sharding_in_use(args: TrainingArguments) -> str | None:
    """The name of a scheme under which a head's weight is not an ordinary tensor, if any."""
    scheme = getattr(args.distributed_state, "distributed_type", None)
    name = str(getattr(scheme, "value", ""))
    if args.fsdp or name == "FSDP":
        return "FSDP"
    if args.deepspeed or name == "DEEPSPEED":
        return "DeepSpeed"
    return "Megatron-LM" if name == "MEGATRON_LM" else None
