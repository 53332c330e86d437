"""Injected allocation failures, for the many cases that real caps would be too slow for."""

import contextlib
import itertools
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import leantrainer
from experiments import arguments, assert_near, averaging, weight_update
from leantrainer.packing import packed_passes, savings
from leantrainer.recovery.headroom import Headroom
from leantrainer.recovery.training import TrainingRunner
from leantrainer.schedule import scheduler

PATCHES = contextlib.ExitStack()  # tests/conftest.py closes it after each test
STYLES = ("Trainer", "subclass", "make_lean")


def fail():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB")


def first_layer(model):
    return next(part for part in model.modules() if isinstance(part, torch.nn.Linear))


def after(layer, act):
    """Calls `act` on each output of a linear layer, from outside, so the model gets no hook."""
    linear, weight = F.linear, layer.weight

    def watched(input, matrix, bias=None):
        output = linear(input, matrix, bias)
        if matrix is weight:
            act(output)
        return output

    PATCHES.enter_context(mock.patch.object(F, "linear", watched))


def limit_rows(model, rows, in_backward=False):
    """Makes any batch of more than `rows` fail. Returns the sizes that were tried."""
    seen, packed_rows, run_layer = [], [], packed_passes.run_layer

    def run_packed(module, forward, arguments, form, layout):
        packed_rows.append(layout.own.shape[0])
        try:
            return run_layer(module, forward, arguments, form, layout)
        finally:
            packed_rows.pop()

    def check(output):
        seen.append(packed_rows[-1] if packed_rows else len(output))
        if seen[-1] > rows and in_backward and output.requires_grad:
            output.register_hook(lambda _: fail())
        elif seen[-1] > rows:
            fail()

    PATCHES.enter_context(mock.patch.object(packed_passes, "run_layer", run_packed))
    after(first_layer(model), check)
    return seen


@contextlib.contextmanager
def cache_of(rows, length=0):
    """Decoding fails with more rows, once the cache is longer. Gives the rows of each failure."""
    update, failed = transformers.Cache.update, []

    def limited(cache, keys, *args, **kwargs):
        is_decoding = keys.shape[2] == 1 and cache.get_seq_length() >= length
        if is_decoding and len(keys) > rows:
            failed.append(len(keys))
            fail()
        return update(cache, keys, *args, **kwargs)

    with mock.patch.object(transformers.Cache, "update", limited):
        yield failed


def fail_at(layer, *passes, in_backward=False):
    """Fails those of the layer's passes that record gradients, counted from 1."""
    count = itertools.count(1)

    def check(output):
        if output.requires_grad and next(count) in passes:
            output.register_hook(lambda _: fail()) if in_backward else fail()

    after(layer, check)


class _FailAt(TorchDispatchMode):
    def __init__(self, left):
        super().__init__()
        self.left = left

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        allocates = not (func.is_view or func._schema.is_mutable)
        self.left[0] -= allocates
        if self.left[0] == 0 and allocates:
            fail()
        return func(*args, **kwargs or {})


def fail_at_operation(number):
    """Fails that operation among those of all training steps. Returns how many are still to go."""
    left, applied = [number], TrainingRunner._applied

    def fragile(runner, job):
        with contextlib.ExitStack() as stack:
            stack.enter_context(_FailAt(left))  # beneath all of ours, as an allocator is
            stack.enter_context(applied(runner, job))
            return stack.pop_all()

    PATCHES.enter_context(mock.patch.object(TrainingRunner, "_applied", fragile))
    return left


def always_tight():
    """An injected failure, unlike a real one, can come in a step that is known to fit."""
    PATCHES.enter_context(mock.patch.object(Headroom, "is_tight", lambda *_: True))


def no_room(_):
    """The schedule sees a full device, so each layer goes a row at a time and is recomputed."""
    PATCHES.enter_context(mock.patch.object(scheduler, "free_bytes", lambda _: -(2**40)))
    always_tight()


def pack_any_size(_=None):
    """Tiny steps gain nothing from packing, and would be left alone."""
    PATCHES.enter_context(mock.patch.object(savings, "_ALWAYS_WORTH", 1))


def fail_times(model, times):
    fail_at(first_layer(model), *range(1, times + 1))


def lean_class(cls, style):
    """Our version of a subclass of stock's Trainer, in each of the ways that people make one."""
    if style == "make_lean":
        return leantrainer.make_lean(cls)
    if cls is transformers.Trainer and style == "Trainer":
        return leantrainer.Trainer
    return type(
        cls.__name__,
        (leantrainer.Trainer,) if cls is transformers.Trainer else (cls, leantrainer.Trainer),
        {},
    )


def train_both(
    folder,
    build,
    squeeze,
    cls=transformers.Trainer,
    lean=None,
    extra=None,
    style="Trainer",
    **options,
):
    """Checks that ours, under `squeeze(model)`, agrees with stock in peace. Returns ours."""
    results = []
    for is_lean in (False, True):
        model, data = build()
        shared = {
            "model": model,
            "args": arguments(folder, **options),
            "train_dataset": data,
            **(extra or {}),
        }
        trainer = (
            lean_class(cls, style)(**shared, lean=lean) if is_lean else averaging(cls(**shared))
        )
        if is_lean:
            squeeze(model)
        update = weight_update(trainer)
        buffers = torch.cat(
            [torch.ones(1), *(buffer.flatten().cpu() for buffer in model.buffers())]
        )
        results.append((update, torch.tensor(trainer.state.log_history[-1]["train_loss"]), buffers))
    for expected, found in zip(*results, strict=True):
        assert_near(found, expected)
    return trainer


def schedules_of(trainer):
    return [recovery.schedule for recovery in trainer.lean_report().recoveries]


def plans_of(trainer):
    return [recovery.plan for recovery in trainer.lean_report().recoveries]
