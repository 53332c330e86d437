"""Which library code is known to treat rows separately, and to ignore padding.

A probe cannot tell: it does not see an adapter that is still zero, weak noise, or a statistic that
only shapes the gradient. So whatever is not listed here keeps its batch whole. The user's own code
is judged elsewhere, in `base/known_code.py`.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import nn

from leantrainer.base.known_code import is_library
from leantrainer.base.snapshot import Buffers
from leantrainer.compat import pytorch
from leantrainer.compat.sharding import FSDP2_CODE

Item = TypeVar("Item")

# tests/schedule/test_coupling.py holds each of these to the claim, with trained weights.
PEFT_TUNERS = (
    *("adalora", "boft", "c3a", "delora", "fourierft", "hra", "ia3", "ln_tuning", "loha", "lokr"),
    *("lora", "miss", "oft", "p_tuning", "prefix_tuning", "prompt_tuning", "randlora", "road"),
    *("shira", "trainable_tokens", "vblora", "vera"),
)
_KNOWN_LAYERS = (
    *("torch.nn.", "torch._dynamo.", "transformers.", "kernels.", "liger_kernel.", "leantrainer."),
    *("bitsandbytes.nn.", "peft.peft_model", "peft.utils.other", "peft.tuners.tuners_utils"),
    *("peft.tuners.lycoris_utils", "peft.tuners._buffer_dict", FSDP2_CODE),
    *(f"peft.tuners.{tuner}." for tuner in PEFT_TUNERS),
)
_QUANTIZERS = "transformers.integrations."  # some scale their input by its largest value
_KNOWN_WEIGHTS = ("torch", "bitsandbytes", "leantrainer")
_KNOWN_LORA_VARIANTS = (
    "Dora",
    "ALora",
)  # the second needs hooks, which keep a backbone's call whole
_KNOWN_HOOKS = (
    *("torch.nn.utils.", "transformers.utils.", "transformers.modeling_utils", "leantrainer."),
    *("bitsandbytes.nn.", "peft.peft_model", "peft.utils.other", FSDP2_CODE),
)
_NEFTUNE = "neftune_post_forward_hook"
_SOFTMAXES = (nn.Softmax, nn.LogSoftmax, nn.Softmin)
_ALONG_POSITIONS = (
    *(nn.Conv1d, nn.RNNBase, nn.AvgPool1d, nn.MaxPool1d),
    *(nn.GroupNorm, nn.InstanceNorm1d, nn.LocalResponseNorm),
    nn.TransformerEncoderLayer,  # which may not be given the mask
)


@functools.lru_cache(1024)
def _is_unknown_class(cls: type) -> bool:
    homes = [base.__module__ for base in cls.__mro__ if issubclass(base, nn.Module)]
    return any(
        is_library(home) and (home.startswith(_QUANTIZERS) or not home.startswith(_KNOWN_LAYERS))
        for home in homes
    )


def _hooks(module: nn.Module) -> Iterator[Any]:
    for name in pytorch.HOOKS:
        for hook in vars(module)[name].values():
            yield getattr(hook, "func", hook)


def _name(item: Any) -> str:
    return getattr(item, "__name__", type(item).__name__)


def _unknown_parts(module: Any) -> Iterator[Any]:
    if _is_unknown_class(module.__class__):
        yield module
    for weight in vars(module)[pytorch.PARAMETERS].values():
        if weight is not None and type(weight).__module__.partition(".")[0] not in _KNOWN_WEIGHTS:
            yield weight
    for variant in vars(module).get("lora_variant", {}).values():
        if not _name(variant).startswith(_KNOWN_LORA_VARIANTS):
            yield variant
    for hook in _hooks(module):
        home = str(getattr(hook, "__module__", None))
        if is_library(home) and not home.startswith(_KNOWN_HOOKS) and _name(hook) != _NEFTUNE:
            yield hook


def _runs_along_first_axis(module: nn.Module) -> bool:
    if isinstance(module, _SOFTMAXES):
        return not module.dim  # without one, it takes the first of three axes
    return isinstance(module, nn.MultiheadAttention | nn.RNNBase) and not module.batch_first


def _row_coupling(module: nn.Module, training: bool) -> str | None:
    if isinstance(module, pytorch.BatchNorm) and (training or module.running_mean is None):
        return "BatchNorm couples the rows"
    if isinstance(module, pytorch.RunningNorm) and training and module.track_running_stats:
        return f"the running statistics of {_name(module)} couple the rows"
    if vars(module).get("max_norm") is not None:
        return "an embedding with max_norm rewrites the rows that the whole batch uses"
    if vars(module).get("scale_grad_by_freq"):
        return "an embedding with scale_grad_by_freq counts its tokens over the whole batch"
    if _runs_along_first_axis(module):
        return f"its {_name(module)} works along the first axis, which may be the batch's"
    if "8bit" in _name(module) and _name(module).startswith(("Linear", "SVDLinear")):
        return "8-bit layers choose their outliers over the whole batch"
    if hasattr(vars(module).get("config"), "expert_capacity"):
        return "the capacity of experts couples the rows"
    if (part := next(_unknown_parts(module), None)) is not None:
        return f"{_name(part)} is not known to treat the rows separately"
    return None


def fixed_rotary_length(model: nn.Module) -> float:
    """Beyond this length, rotary positions adapt to the batch's longest row."""
    limits: list[Any] = [math.inf]
    for module in model.modules():
        kinds = str(vars(module).get("rope_type"))
        if "dynamic" in kinds or "longrope" in kinds:
            config: Any = getattr(module, "config", None) or model.config
            holders = (vars(config), getattr(config, "rope_scaling", None) or {})
            limits += [holder.get("original_max_position_embeddings") for holder in holders]
            limits.append(config.max_position_embeddings)
    return min(filter(None, limits))


def why_rows_are_coupled(model: nn.Module, training: bool | None = None) -> str | None:
    """`training` is the mode that the model is about to be put in. None is the one it is in."""
    for module in model.modules():
        if reason := _row_coupling(module, module.training if training is None else training):
            return reason
    return None


def _mixes_positions(module: nn.Module) -> bool:
    if isinstance(module, _SOFTMAXES):
        return module.dim in (1, -2)
    return isinstance(module, _ALONG_POSITIONS)


def why_padding_counts(backbone: nn.Module) -> str | None:
    """Packing joins the rows, so it needs them to be separate too."""
    for module in backbone.modules():
        if _mixes_positions(module):
            return f"its {_name(module)} mixes tokens outside attention"
    return why_rows_are_coupled(backbone)


def _has_spectral_norm(module: nn.Module) -> bool:
    return any(_name(part).endswith("SpectralNorm") for part in (module, *_hooks(module)))


def moves_buffers(model: Any) -> bool:
    """Whether a pass in training may. Other libraries' layers with buffers count as doing so."""
    return any(
        _has_spectral_norm(part)
        or isinstance(part, pytorch.RunningNorm)
        or (any(True for _ in part.buffers(recurse=False)) and _is_unknown_class(part.__class__))
        for part in model.modules()
    )


def from_same_buffers(
    buffers: list[tuple[nn.Module, str]], parts: Iterable[Item], refusal: type[Exception]
) -> Iterator[Item]:
    """Gives out a batch's parts, so that their passes move the buffers as one pass would.

    A spectral norm's buffers follow the weights alone, so each part starts from the same ones. Any
    other buffer that moves may follow the data. It is put back, and `refusal` is raised.
    """
    rewound = Buffers([item for item in buffers if _has_spectral_norm(item[0])])
    fixed = Buffers([item for item in buffers if not _has_spectral_norm(item[0])])
    for part in parts:
        rewound.restore()
        yield part
    if fixed.have_changed():
        rewound.restore()
        fixed.restore()
        raise refusal
