"""Takes a failed step of the user's code back, or says why that cannot be done."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from leantrainer.base import data_watch
from leantrainer.base.snapshot import Buffers, RandomState
from leantrainer.compat.pytorch import has_alias
from leantrainer.recovery.effects import Effects, UnseenError
from leantrainer.recovery.library_modules import LibraryModules


class Witness:
    """Watches the user's code over one run or one evaluation, and makes a Start for each step."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._unseen: str | None = None
        self.names = {"forward"}  # of all that the user's code is known to use
        self._library: LibraryModules | None = None
        self.reached: list[Tensor] = []  # through `.data`, since the latest Start
        self.has_reached_a_weight = False
        self.optimizer_steps = 0  # a fused optimizer changes weights without bumping their version
        self._step_hook: Any = None

    def on_data(self, tensor: Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            self.has_reached_a_weight = True
        if tensor.is_leaf and not any(tensor is other for other in self.reached[-4:]):
            self.reached.append(tensor)

    def listen(self) -> None:
        data_watch.listen(self)
        if self._step_hook is None:  # an alias that was taken earlier is as good as a reach
            weights = (
                w
                for w in self._trainer.model.parameters()
                if type(w) is nn.Parameter and w.layout == torch.strided
            )
            self.has_reached_a_weight |= any(map(has_alias, weights))
        self._step_hook = self._step_hook or register_optimizer_step_post_hook(self._count_step)

    def _count_step(self, *_: Any) -> None:
        self.optimizer_steps += 1

    def close(self) -> None:
        data_watch.stop(self)
        self.reached = []
        if self._step_hook:
            self._step_hook.remove()

    def start(self, user_code: list[Any], weights: list[Tensor], batch: Any) -> "Start":
        self.reached, effects = [], None
        if self._unseen is None:
            try:
                effects = self._effects(
                    [*user_code, self._trainer, self._trainer.model, batch], weights
                )
            except UnseenError as error:
                self._unseen = f"your code can reach {error}, whose state cannot be saved"
            except Exception as error:  # any object can answer a look in any way
                self._unseen = f"the state of your code could not be saved ({error!r})"
        return Start(self, effects, self._unseen, RandomState.around(self._trainer.args.device))

    def _effects(self, roots: list[Any], weights: list[Tensor]) -> Effects:
        while True:  # a name that is found late may lead on from an object that was met early
            known = len(self.names)
            if self._library is None or not self._library.is_current(self.names):
                self._library = LibraryModules(self._trainer.model, self.names)
            effects = Effects(roots, self.names, self._library, weights)
            if known == len(self.names):
                return effects

    def outward_counts(self) -> tuple[int, int]:
        return self.optimizer_steps, len(self._trainer.state.log_history)


class Start:
    """The state before one step of the user's code."""

    def __init__(
        self, witness: Witness, effects: Effects | None, unseen: str | None, random: RandomState
    ) -> None:
        self._witness, self._effects, self._unseen, self._random = witness, effects, unseen, random
        self._reached, self._counts = witness.reached, witness.outward_counts()

    def obstacle(self) -> str | None:
        effects = self._effects
        if effects is None:
            return self._unseen
        if self._counts != self._witness.outward_counts():
            return "your code has logged or stepped an optimizer in this step"
        if effects.has_uncopied_change() or any(map(effects.reached_through_data, self._reached)):
            return (
                "your code may have changed a weight or a large tensor, of which there is no copy"
            )
        return None

    def has_effects(self) -> bool:
        return self.obstacle() is not None or self._effects is None or self._effects.have_happened()

    def restore(self) -> None:
        assert self._effects is not None
        self._effects.undo()
        self._random.restore()


class PureStart:
    """The state before a step that runs only library code."""

    def __init__(self, device: torch.device, buffers: list[tuple[nn.Module, str]]) -> None:
        self._saved = RandomState.around(device), Buffers(buffers)

    def obstacle(self) -> None:
        return None

    def restore(self) -> None:
        for state in self._saved:
            state.restore()
