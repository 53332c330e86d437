"""Looks for the user's code in a step, which decides what may be done with that step."""

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import Trainer

from leantrainer.base.known_code import is_known, user_code_in_step, user_parts
from leantrainer.base.snapshot import ModuleIndex, stateful_buffers
from leantrainer.compat.pytorch import gradient_hooks
from leantrainer.compat.sharding import sharding_of
from leantrainer.estimation.targets import gpu_arch
from leantrainer.head.companions import companion_models
from leantrainer.layers.fusion import LayerFusion
from leantrainer.schedule import independence
from leantrainer.schedule.coupling import fixed_rotary_length
from leantrainer.schedule.layers import AskedCheckpointing, Layer, find_layers
from leantrainer.schedule.sharded import why_layer_runs_once, working_bytes


class Survey:
    """What was found at one moment. It is taken again when a hook is added or memory runs out."""

    def __init__(
        self, trainer: Trainer, assumes_pure: bool, training: bool, earlier: "Survey | None"
    ) -> None:
        model: nn.Module = trainer.model
        step = "training_step" if training else "prediction_step"
        self.user_code = [*user_code_in_step(trainer, step), *user_parts(model)]
        self.is_assumed_pure = assumes_pure and bool(self.user_code)
        self.why_whole = independence.why_not_split(trainer, self.is_assumed_pure, training)
        if self.user_code and not self.is_assumed_pure:
            self.why_whole = self.why_whole or independence.CUSTOM_LOSS

        self._index = ModuleIndex(model)
        self._hooks_registered = RemovableHandle.next_id
        groups = getattr(trainer.optimizer, "param_groups", ())  # it may hold a loss's weights too
        weights = (*model.parameters(), *(w for group in groups for w in group["params"]))
        self.weights: list[Tensor] = list(dict.fromkeys(weights))
        self._gradient_hooks = gradient_hooks(self.weights)
        self.buffers = stateful_buffers(model)
        self.rotary_length = fixed_rotary_length(model)
        callbacks = trainer.callback_handler.callbacks
        self.has_code_between_batches = not all(is_known(c.on_substep_end) for c in callbacks)

        others = [other for _, other in companion_models(trainer)] if self.user_code else []
        stacks = {layer.module: layer.stack for layer in earlier.layers} if earlier else {}
        self.models = [model, *others]
        sharding = sharding_of(model, trainer.args)
        self.working_bytes = working_bytes(model) if sharding else 0
        whys = {x: why_layer_runs_once(x.module, sharding) for x in find_layers(self.models)}
        self.layers: list[Layer] = [layer for layer, why in whys.items() if not why]
        self.why_layers_run_once = next(filter(None, whys.values()), None)
        for layer in self.layers:
            layer.stack = stacks.get(layer.module, layer.stack)  # with what it has learnt
        modules = [layer.module for layer in self.layers]
        arch = gpu_arch(trainer.args.device)
        self.layer_fusion = LayerFusion([model, *others], modules, arch, bool(self.user_code))
        self.checkpointing = AskedCheckpointing(model, self.layers)

    @property
    def is_stale(self) -> bool:
        if self._hooks_registered == RemovableHandle.next_id:
            return False
        self._hooks_registered = RemovableHandle.next_id  # most hooks are a step's own, and gone
        has_same_hooks = self._gradient_hooks == gradient_hooks(self.weights)
        return not (has_same_hooks and self._index.is_current())
