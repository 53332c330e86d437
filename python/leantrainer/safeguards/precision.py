"""Trains a model that was given in fp16, or in bf16 with `fp16=True`, as mixed precision.

In fp16, AdamW's epsilon and most squared gradients are zero, so its first step divides by zero.
accelerate keeps its precision in a state that the whole process shares. We leave that alone, and
give the loss scaler to one trainer's accelerator and autocast to one model.
"""

import contextlib
import functools
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from transformers import Trainer, TrainingArguments

from leantrainer.base.known_code import is_library
from leantrainer.base.sizes import format_size
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.compat.hugging_face import OPTIMIZERS, UNWRAPPED_FORWARD
from leantrainer.compat.pytorch import RunningNorm, graph_task
from leantrainer.compat.rebinding import swapped
from leantrainer.compat.sharding import sharding_of
from leantrainer.report import Fallback, LeanReport

_NORMS = (nn.LayerNorm, nn.GroupNorm, RunningNorm)


def widened_dtypes(scales_loss: bool) -> tuple[torch.dtype, ...]:
    """Those in which no weight is trained. GradScaler cannot unscale bf16 gradients either."""
    return (torch.float16, torch.bfloat16) if scales_loss else (torch.float16,)


def _narrow(
    tensors: Iterable[torch.Tensor], dtypes: tuple[torch.dtype, ...] = widened_dtypes(True)
) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.dtype in dtypes]


def _widen(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor.grad = None
        tensor.data = tensor.data.float()  # in place, for tied weights and a given optimizer


def bytes_to_widen(model: nn.Module, args: TrainingArguments) -> int:
    """Of the fp32 copies. The blocks that the old weights leave may be too small to reuse."""
    narrow = _narrow(model.parameters(), widened_dtypes(args.fp16))
    return sum(2 * weight.nbytes for weight in narrow if weight.requires_grad)


def _widen_trainable(model: nn.Module, dtypes: tuple[torch.dtype, ...]) -> int:
    """Returns the bytes that this adds."""
    trainable = [weight for weight in _narrow(model.parameters(), dtypes) if weight.requires_grad]
    added = sum(weight.nbytes for weight in trainable)
    _widen(trainable)
    for module in model.modules():
        # BatchNorm's statistics, for one, must have the dtype of its weights.
        if any(weight.dtype == torch.float32 for weight in module.parameters(recurse=False)):
            _widen(_narrow(module.buffers(recurse=False), dtypes))
    if not _narrow(model.parameters(), dtypes):
        _widen(_narrow(model.buffers(), dtypes))
    return added


def _unscale_gradients(accelerator: Accelerator, optimizer: Any = None) -> None:
    chosen = getattr(accelerator, OPTIMIZERS) if optimizer is None else optimizer
    for item in chosen if isinstance(chosen, list | tuple) else [chosen]:
        while isinstance(item, AcceleratedOptimizer):
            item = item.optimizer
        accelerator.scaler.unscale_(item)


@contextlib.contextmanager
def _autocast_forward(model: nn.Module, autocast: torch.autocast) -> Iterator[None]:
    """Wraps `forward` as accelerate does, so that its `unwrap_model` can undo this as well."""
    if UNWRAPPED_FORWARD in vars(model):
        yield
        return
    own_forward, forward = vars(model).get("forward"), model.forward
    function = getattr(forward, "__func__", None)
    wrapped = convert_outputs_to_fp32(autocast(function or forward))
    vars(model)[UNWRAPPED_FORWARD] = forward
    vars(model)["forward"] = types.MethodType(wrapped, model) if function else wrapped
    try:
        yield
    finally:
        # A model that mixes fp16 and fp32 weights cannot run without it.
        if not _narrow(model.parameters()):
            vars(model).pop(UNWRAPPED_FORWARD, None)
            del model.forward
            if own_forward is not None:
                model.forward = own_forward


def _computes_in_bf16(accelerator: Accelerator) -> bool:
    return accelerator.mixed_precision == "bf16"


def _autocast(trainer: Trainer) -> torch.autocast:
    dtype = torch.bfloat16 if _computes_in_bf16(trainer.accelerator) else torch.float16
    return torch.autocast(trainer.args.device.type, dtype)


def _refusing_unscaled_backward() -> contextlib.AbstractContextManager[None]:
    """A script that never asked for loss scaling may call `loss.backward()`, and skip it."""
    stock = torch.Tensor.backward

    @functools.wraps(stock)
    def backward(loss: torch.Tensor, gradient: Any = None, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__")
        if gradient is None and not is_library(caller) and graph_task() == -1:
            raise RuntimeError(
                "This model has fp16 weights, so leantrainer scales its loss. "
                "Call self.accelerator.backward(loss) in place of loss.backward()."
            )
        return stock(loss, gradient, *args, **kwargs)

    return swapped(torch.Tensor, "backward", backward)


def _scale_losses(trainer: Trainer) -> bool:
    """Returns whether the scaler is ours."""
    accelerator = trainer.accelerator
    if accelerator.scaler is not None or _computes_in_bf16(accelerator):
        return "unscale_gradients" in vars(accelerator)
    accelerator.scaler = torch.amp.GradScaler(trainer.args.device.type)
    # Clipping relies on this, and accelerate's does nothing unless the shared state says fp16.
    accelerator.unscale_gradients = functools.partial(
        _unscale_gradients, weakref.proxy(accelerator)
    )
    while isinstance(trainer.optimizer, AcceleratedOptimizer):  # wrapped without the scaler
        trainer.optimizer = trainer.optimizer.optimizer
    return True


class MixedPrecision:
    """Remembers for a trainer's life whether it has widened that trainer's model."""

    def __init__(self, report: LeanReport) -> None:
        self._report = report
        self.is_on = self._has_own_scaler = False
        self._frozen_narrow: tuple[torch.Tensor, ...] = ()

    @contextlib.contextmanager
    def training(self, trainer: Trainer) -> Iterator[None]:
        self.widen(trainer)
        with self.predicting(trainer, may_generate=False) as stack:
            self._has_own_scaler = self.is_on and _scale_losses(trainer)
            # CUDA's autocast widens a norm's weights for each call. The CPU's leaves that to us.
            for module in trainer.model.modules() if self.is_on else ():
                if isinstance(module, _NORMS) and any(
                    w.is_cpu for w in _narrow(module.parameters())
                ):
                    stack.enter_context(module.register_forward_pre_hook(self._follow_input))
            yield

    def step(self, has_user_code: bool) -> contextlib.AbstractContextManager[None]:
        """A hook could not tell `loss.backward()` from the second half of a scaled pass."""
        is_at_risk = has_user_code and self._has_own_scaler
        return _refusing_unscaled_backward() if is_at_risk else contextlib.nullcontext()

    def predicting(self, trainer: Trainer, may_generate: bool = True) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        # DataParallel's replicas would all call a forward that is bound to the first GPU's model.
        if self.is_on and not (trainer.accelerator.native_amp or trainer.args.n_gpu > 1):
            stack.enter_context(_autocast_forward(trainer.model, _autocast(trainer)))
        # generate() calls the encoder without going through the model's forward.
        if self.is_on and may_generate and getattr(trainer.args, "predict_with_generate", False):
            stack.enter_context(_autocast(trainer))
        return stack

    def add_autocast(self, trainer: Trainer, around_the_loss: contextlib.ExitStack) -> None:
        if self.is_on and trainer.args.n_gpu > 1:
            around_the_loss.enter_context(_autocast(trainer))

    def widen_unfrozen(self, trainer: Trainer) -> None:
        if any(weight.requires_grad for weight in self._frozen_narrow):  # a callback unfroze it
            self.widen(trainer)

    def widen(self, trainer: Trainer) -> None:
        has_fp16 = bool(_narrow(trainer.model.parameters(), (torch.float16,)))
        scaler = trainer.accelerator.scaler
        scales = (
            scaler.is_enabled()
            if scaler
            else has_fp16 and not _computes_in_bf16(trainer.accelerator)
        )
        dtypes = widened_dtypes(scales)
        narrow = _narrow(trainer.model.parameters(), dtypes)
        self._frozen_narrow = tuple(weight for weight in narrow if not weight.requires_grad)
        # Stock trains fp32 adapters on frozen bf16 weights as they are.
        if not has_fp16 and len(self._frozen_narrow) == len(narrow):
            return
        given = "fp16" if has_fp16 else "bf16"
        device = trainer.args.device.type
        other_device = None if device in ("cpu", "cuda") else device
        owner = sharding_of(trainer.model, trainer.args) or other_device
        if (
            reason := f"its precision is left to {owner}"
            if owner
            else unsupported_reason(Feature.PRECISION)
        ):
            self._report.add_fallback(Fallback(f"the {given} model", reason))
            self._frozen_narrow = ()
            return
        added = _widen_trainable(trainer.model, dtypes)
        self.is_on = True
        if added or not trainer.accelerator.native_amp:
            how = (
                "bf16 autocast"
                if _computes_in_bf16(trainer.accelerator)
                else "fp16 autocast and loss scaling"
            )
            why = "their updates underflow in fp16" if has_fp16 else "loss scaling needs it"
            self._report.add_note(
                f"The model has {given} weights, so it trains with {how}. Trainable weights are "
                f"kept and saved in fp32, which takes {format_size(added)} more, because {why}. "
                f"Frozen weights stay in {given}.",
                f"{given} weights",
            )

    def _follow_input(self, norm: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        narrow = _narrow([*norm.parameters(), *norm.buffers()])
        if narrow and inputs and inputs[0].dtype != narrow[0].dtype:
            _widen(narrow)
            note = "On a CPU, frozen norm layers with wider input are kept in fp32."
            self._report.add_note(note, warns=False)
