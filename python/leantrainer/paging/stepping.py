"""Runs the user's own optimizer on a few weights at a time, with their gradients and state."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from leantrainer.base.streamed import Streamed
from leantrainer.compat.pytorch import version_of
from leantrainer.paging import optimizers
from leantrainer.paging.interrupts import finishing
from leantrainer.paging.optimizers import Group
from leantrainer.paging.paged_tensor import PagedTensor
from leantrainer.paging.state import PagedState, bring_back


def step_a_part(step: Callable[[Any], Any], optimizer: Optimizer) -> None:
    """Some optimizers count their steps in their groups. Only a step's last call may move those."""
    before = [dict(group) for group in optimizer.param_groups]
    step(optimizer)
    for group, settings in zip(optimizer.param_groups, before, strict=True):
        group.clear()
        group.update(settings)


def _is_moment(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _is_flat(tensor: Tensor) -> bool:
    if isinstance(tensor, PagedTensor):
        return tensor.is_whole
    return tensor.layout == torch.strided and tensor.is_contiguous()


def _read_part(tensor: Tensor, start: int, end: int) -> Tensor:
    if isinstance(tensor, PagedTensor):
        return tensor.stored.read(start, end)
    return tensor.view(-1)[start:end]


def _write_part(tensor: Tensor, values: Tensor, start: int) -> None:
    if isinstance(tensor, PagedTensor):
        tensor.stored.write_part(values, start)
    else:
        tensor.view(-1)[start : start + len(values)].copy_(values)


class BucketedStep:
    """Owns two hooks on an optimizer, for one run.

    The first does the whole update, a bucket at a time, and hides the gradients. The real `step`
    then finds nothing to do, and the second shows them again. So a GradScaler, a scheduler and the
    user's own hooks each see one ordinary step.
    """

    def __init__(self, optimizer: Optimizer, state: PagedState, bucket_bytes: int) -> None:
        step = optimizers.bare_step(optimizer)
        assert step is not None
        self._optimizer = optimizer
        self._bare_step = step
        self._state = state
        self._bucket_bytes = bucket_bytes
        self._slices = optimizers.is_elementwise(optimizer)
        self._hidden: dict[Tensor, Tensor] = {}
        self._depth = 0  # a subclass's step may call its base's, hooks and all
        self._before: Any = optimizer.register_step_pre_hook(self._update)
        self._after: Any = optimizer.register_step_post_hook(self._finish)

    def stay_innermost(self) -> None:
        """The user's hooks must see the gradients, and the weights before or after the update."""
        self._before.hooks_dict_ref().move_to_end(self._before.id)
        self._after.hooks_dict_ref().move_to_end(self._after.id, last=False)

    def close(self) -> None:
        self._before.remove()
        self._after.remove()
        self._show_gradients()

    def _update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._depth == 0 and any(map(callable, (*args[1:], *kwargs.values()))):
            raise ValueError(
                "A paged optimizer cannot step with a closure, which would run once for each "
                "bucket. Set LeanConfig(offload_state=False)."
            )
        self._depth += 1
        if self._depth > 1:
            return
        weights = [weight for _, weight in optimizers.weights_of(optimizer)]
        self._hidden = {weight: weight.grad for weight in weights if weight.grad is not None}
        try:
            with finishing("the optimizer's step"):
                for weight in self._hidden:
                    weight.grad = None
                for group, bucket in self._buckets():
                    if self._needs_slices(bucket[0]):
                        self._update_in_slices(group, bucket[0])
                    else:
                        self._update_together(group, bucket)
        except BaseException:
            self._show_gradients()
            raise

    def _finish(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._show_gradients()

    def _show_gradients(self) -> None:
        for weight, gradient in self._hidden.items():
            weight.grad = gradient
        self._hidden, self._depth = {}, 0

    def _buckets(self) -> Iterator[tuple[Group, list[Tensor]]]:
        """In the optimizer's own order. A weight larger than a bucket comes alone."""
        for group in self._optimizer.param_groups:
            bucket: list[Tensor] = []
            size = 0
            # One call steps a weight as often as its group lists it, so it is in one bucket.
            for weight in dict.fromkeys(item for item in group["params"] if item in self._hidden):
                if bucket and size + weight.nbytes > self._bucket_bytes:
                    yield group, bucket
                    bucket, size = [], 0
                bucket.append(weight)
                size += weight.nbytes
            if bucket:
                yield group, bucket

    def _step(self, group: Group, gradients: dict[Tensor, Tensor]) -> list[Tensor]:
        """Steps these weights alone. Returns those whose gradient the optimizer changed."""
        versions = {weight: version_of(gradient) for weight, gradient in gradients.items()}
        try:
            for weight, gradient in gradients.items():
                weight.grad = gradient
            step_a_part(self._bare_step, self._optimizer)
        finally:
            for weight in gradients:
                weight.grad = None
        if group.get("fused"):  # its kernels write a gradient only when they unscale it
            return [*gradients] if getattr(self._optimizer, "grad_scale", None) is not None else []
        return [weight for weight in gradients if version_of(gradients[weight]) != versions[weight]]

    def _update_together(self, group: Group, bucket: list[Tensor]) -> None:
        state = self._optimizer.state
        gradients, earlier = {}, {}
        for weight in bucket:
            gradient = self._hidden[weight]
            gradients[weight] = gradient.fetch() if isinstance(gradient, PagedTensor) else gradient
            earlier[weight] = bring_back(state.get(weight, {}))
        for weight in self._step(group, gradients):
            if gradients[weight] is not self._hidden[weight]:
                self._hidden[weight].copy_(gradients[weight])
        for weight in bucket:
            self._state.send(weight, state.get(weight, {}), earlier[weight])

    def _needs_slices(self, weight: Tensor) -> bool:
        is_large = weight.nbytes > self._bucket_bytes
        is_plain = type(weight) in (nn.Parameter, Tensor) or isinstance(weight, Streamed)
        if not (self._slices and is_large and is_plain):
            return False
        gradient = self._hidden[weight]
        entries = self._optimizer.state.get(weight, {}).values()
        moments = list(filter(_is_moment, entries))
        kind = PagedTensor if weight in self._state else Tensor
        return all(_is_flat(tensor) for tensor in (weight, gradient, *moments)) and all(
            type(moment) is kind and moment.shape == weight.shape for moment in moments
        )

    def _new_moment(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if weight in self._state:
            return self._state.empty(weight, weight.shape, dtype)
        return torch.empty_like(weight, dtype=dtype)

    def _update_in_slices(self, group: Group, weight: Tensor) -> None:
        """Each slice is a weight of its own for one call, and starts from the same step count."""
        state, gradient = self._optimizer.state, self._hidden[weight]
        before = state.get(weight, {})
        after = dict(before)
        length = self._bucket_bytes // weight.element_size()
        mentions = sum(item is weight for item in group["params"])
        for start in range(0, weight.numel(), length):
            end = min(start + length, weight.numel())
            part = weight.detach().view(-1)[start:end]
            values = _read_part(gradient, start, end)
            state[part] = entries = {
                key: _read_part(value, start, end) if _is_moment(value) else copy.deepcopy(value)
                for key, value in before.items()
            }
            group["params"].extend([part] * mentions)
            try:
                if self._step(group, {part: values}):
                    _write_part(gradient, values, start)
            finally:
                del group["params"][-mentions:]
                del state[part]
            for key, value in entries.items():
                if _is_moment(value):
                    if not _is_moment(after.get(key)):
                        after[key] = self._new_moment(weight, value.dtype)
                    _write_part(after[key], value, start)
                else:
                    after[key] = value
        if after:
            state[weight].update(after)
