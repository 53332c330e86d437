"""Averages the losses that stock would add up, over accumulated batches and over devices.

Stock leaves the averaging to any loss that it can hand `num_items_in_batch`. A signature does not
show whether the loss uses that count, so the first batch watches it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import Trainer

from leantrainer.base.known_code import has_library_loss, is_stock_method
from leantrainer.compat.features import Feature
from leantrainer.compat.hugging_face import SMOOTHER_TAKES_COUNT
from leantrainer.compat.pytorch import tree_leaves, tree_map_only
from leantrainer.report import LeanReport

_COUNT = "num_items_in_batch"
_AS_A_NUMBER = {"item", "tolist", "numpy", "__int__", "__float__", "__index__", "__bool__"}


class WatchedCount(Tensor):
    """A count that notes whether it, or anything made from it alone, has met a loss."""

    plain: Tensor
    uses: list[str]

    @classmethod
    def of(cls, count: Tensor, uses: list[str]) -> "WatchedCount":
        watched = count.as_subclass(cls)
        watched.plain, watched.uses = count, uses
        return watched

    def __rtruediv__(self, other: Any) -> Tensor:
        # Python asks a subclass first, so whatever watches the division sees an ordinary tensor.
        self.uses.append("div")
        return other / self.plain

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        uses = next((tensor.uses for tensor in tensors if isinstance(tensor, cls)), [])
        args, kwargs = tree_map_only(cls, lambda count: count.plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        others = (tensor for tensor in tensors if not isinstance(tensor, cls))
        if func.__name__ in _AS_A_NUMBER or any(tensor.is_floating_point() for tensor in others):
            uses.append(func.__name__)
            return result
        return cls.of(result, uses) if type(result) is Tensor else result


def watching_model(model: nn.Module, uses: list[str]) -> RemovableHandle:
    """At the model, since DataParallel hands each replica a plain copy of the count."""

    def watch(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if type(count := kwargs.get(_COUNT)) is Tensor:
            return args, kwargs | {_COUNT: WatchedCount.of(count, uses)}
        return None

    return model.register_forward_pre_hook(watch, with_kwargs=True)


def _sums_its_examples(model: nn.Module) -> bool:
    """Adding up such losses already gives that of one large batch."""
    return getattr(getattr(model, "config", None), "ctc_loss_reduction", None) == "sum"


def _excess(trainer: Trainer) -> int:
    """What stock multiplies a mean by, if it takes that mean for a share of the window's sum."""
    args = trainer.args
    devices = max(args.world_size, args.n_gpu) if args.average_tokens_across_devices else 1
    return args.gradient_accumulation_steps * devices


class Averaging:
    """Learns in a run's first batch whether the loss ignores the count, and then acts on it."""

    def __init__(self, report: LeanReport) -> None:
        self._report = report
        self._is_known = self._corrects = False

    def _applies(self, trainer: Trainer, count: Any) -> bool:
        return (
            type(count) is Tensor
            and _excess(trainer) > 1
            and (trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None)
            # A subclass that sets this has said how its loss is scaled.
            and getattr(trainer, "loss_is_scaled_for_ga", None) is None
            and not _sums_its_examples(trainer.model)
            and self._report.allows(Feature.ACCUMULATION)
        )

    @contextlib.contextmanager
    def around(self, trainer: Trainer, given: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
        """Gives the arguments that the step should get after its batch. The count is the first."""
        with contextlib.ExitStack() as stack:
            if self._corrects:
                self._correct(trainer, stack)
            elif not self._is_known and given and self._applies(trainer, given[0]):
                # A tensor subclass would cost a compiled model a second compilation.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
                if has_library_loss(trainer):
                    self._watch_library_loss(trainer, stack)
                else:
                    given = (
                        stack.enter_context(self._watching_own_loss(trainer, given[0])),
                        *given[1:],
                    )
            yield given

    def _correct(self, trainer: Trainer, stack: contextlib.ExitStack) -> None:
        """Stock averages for a model that takes no count. It asks again after the forward pass."""
        stack.callback(
            setattr, trainer, "model_accepts_loss_kwargs", trainer.model_accepts_loss_kwargs
        )
        trainer.model_accepts_loss_kwargs = False
        self._is_known = self._corrects = True
        cure = "leantrainer averages them over the accumulated batches and the devices instead."
        if not is_stock_method(trainer, "training_step"):
            cure = (
                "leantrainer has transformers' training_step average them. If yours calls backward "
                "itself, it must divide its loss by the number of accumulated batches."
            )
        self._report.add_note(
            "This model's loss ignores num_items_in_batch, so transformers would make the "
            f"gradients and the logged loss {_excess(trainer)} times too large. {cure}",
            "accumulation",
        )

    def _watch_library_loss(self, trainer: Trainer, stack: contextlib.ExitStack) -> None:
        if trainer.label_smoother is not None:
            self._is_known = True
            if not SMOOTHER_TAKES_COUNT:
                self._correct(trainer, stack)
            return
        uses: list[str] = []

        def judge(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            if isinstance(kwargs.get(_COUNT), WatchedCount):
                self._is_known = True
                if not uses:
                    self._correct(trainer, stack)

        stack.enter_context(watching_model(trainer.model, uses))
        stack.enter_context(trainer.model.register_forward_hook(judge, with_kwargs=True))

    @contextlib.contextmanager
    def _watching_own_loss(self, trainer: Trainer, count: Tensor) -> Iterator[Tensor]:
        """The user may mean the sum, or scale the loss in another way."""
        uses: list[str] = []
        with watching_model(trainer.model, uses):
            yield WatchedCount.of(count, uses)
        self._is_known = True
        cure = (
            "set trainer.model_accepts_loss_kwargs = False before train()"
            if trainer.compute_loss_func is None
            else "have compute_loss_func divide its summed loss by num_items_in_batch"
        )
        if not uses:
            self._report.add_note(
                "Your loss ignores num_items_in_batch, so transformers adds up the batches of a "
                "step instead of averaging them: with a mean loss, the gradients and the logged "
                f"loss are {_excess(trainer)} times too large. leantrainer keeps stock's numbers. "
                f"To average, {cure}.",
                "accumulation",
            )
