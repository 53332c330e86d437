"""Takes every call of `generate` that a trainer's thread makes while it trains or evaluates."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel, Trainer
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from leantrainer.base.interception import intercepted
from leantrainer.compat.features import Feature
from leantrainer.compat.hugging_face import sharding_in_use
from leantrainer.config import LeanConfig
from leantrainer.generation.calls import GenerateCall
from leantrainer.generation.diagnosis import explain
from leantrainer.generation.splitting import Generation, Shortages
from leantrainer.ops.host_store import open_activation_store
from leantrainer.report import LeanReport, Recovery
from leantrainer.schedule.offloading import Offloader
from leantrainer.schedule.plan import Schedule

_OTHER_TOKENS = (
    "A split generation had no room for the random numbers of its whole batch. Its samples have "
    "stock's distribution, but they are other ones, and depend on how many rows fit."
)


def splitting_generation(
    trainer: Trainer, config: LeanConfig, report: LeanReport, entered: Container[str]
) -> contextlib.AbstractContextManager[None]:
    """`entered` holds the names of the trainer's methods that are running."""
    if not config.recover:
        return contextlib.nullcontext()
    return intercepted(GenerationMixin, "generate", _Splitter(trainer, config, report, entered))


class _Splitter:
    """It stands beneath PEFT's and the models' own `generate`, which all end in transformers'."""

    def __init__(
        self, trainer: Trainer, config: LeanConfig, report: LeanReport, entered: Container[str]
    ) -> None:
        self._trainer, self._config, self._report, self._entered = trainer, config, report, entered
        self._shortages = weakref.WeakKeyDictionary[nn.Module, Shortages]()

    def __call__(
        self, generate: Callable[..., Any], model: object, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not (isinstance(model, PreTrainedModel) and self._report.allows(Feature.GENERATION)):
            return generate(model, *args, **kwargs)
        settings = self._trainer.args
        call = GenerateCall(generate, model, args, kwargs, self._is_sharded(model))
        device = model.device if model.device.type == "cuda" else settings.device
        opening = (self._config, settings.output_dir, self._report, device)
        offloader = Offloader(device, functools.partial(open_activation_store, *opening))
        shortages = self._shortages.setdefault(model, Shortages())
        generation = Generation(call, shortages, device, offloader)
        output = generation.run()
        if generation.failure:
            # A search for a batch size knows the allocator's words, and can only shrink a step's.
            is_between_steps = self._trainer.is_in_train and "training_step" not in self._entered
            is_quoted = not (is_between_steps and settings.auto_find_batch_size)
            raise explain(call, generation.failure, is_quoted)
        if generation.was_short:
            self._report_recovery(
                call, Schedule(generation.rows or call.rows, generation.layer_rows)
            )
        if not generation.noise.fits:
            self._report.add_note(_OTHER_TOKENS)
        return output

    def _is_sharded(self, model: nn.Module) -> bool:
        """Whether its forward pass may wait for other processes."""
        scheme = sharding_in_use(self._trainer.args)
        if scheme is not None and (scheme != "DeepSpeed" or is_deepspeed_zero3_enabled()):
            return True
        has_peers = torch.distributed.is_available() and torch.distributed.is_initialized()
        return has_peers and (
            any(map(is_fsdp_managed_module, model.modules()))
            or any(hasattr(weight, "device_mesh") for weight in model.parameters())
        )

    def _report_recovery(self, call: GenerateCall, taken: Schedule) -> None:
        is_training = not ("evaluate" in self._entered or "predict" in self._entered)
        step = self._trainer.state.global_step + ("training_step" in self._entered)
        batch = f"a generation from {call.prompts}"
        plan = taken._replace(layer_rows=0) if taken.rows < call.rows else taken
        self._report.add_recovery(
            Recovery(step, is_training, batch, plan.describe(call.rows), taken)
        )
