"""Runs stock's trainer and ours under one sharding scheme, in each of two CPU processes."""

import contextlib
import os
import sys
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import scarcity
from experiments import arguments, assert_near

RANK = int(os.environ.get("RANK", 0))


@contextlib.contextmanager
def fsdp2(precision=None, **options):
    """accelerate takes up FSDP only on an accelerator, though it runs on a CPU too."""
    defaults = {"auto_wrap_policy": "transformer_based_wrap", "state_dict_type": "FULL_STATE_DICT"}
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, **defaults | options)
    if precision:
        plugin.set_mixed_precision(precision)
    stock = AcceleratorState.__init__

    def marked_as_fsdp(state, *args, **kwargs):
        stock(state, *args, **kwargs)
        if kwargs.get("_from_accelerator"):
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    # transformers 4 keeps the precision in the environment.
    with (
        mock.patch.object(AcceleratorState, "__init__", marked_as_fsdp),
        mock.patch.dict(os.environ),
    ):
        yield


class Collectives(TorchDispatchMode):
    """The name and the size of each one, in order."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func.namespace == "c10d":
                sizes = [leaf.numel() for leaf in tree_leaves(args) if torch.is_tensor(leaf)]
                self.calls.append((func.__name__, sum(sizes)))
            return func(*args, **kwargs or {})


def whole_weights(model):
    weights = (w.full_tensor() if isinstance(w, DTensor) else w for w in model.parameters())
    return torch.cat([weight.detach().flatten().double() for weight in weights])


class Run(NamedTuple):
    trainer: transformers.Trainer
    update: torch.Tensor
    losses: torch.Tensor
    collectives: list  # of its training steps


def trained(trainer, around_step=contextlib.nullcontext, **options):
    before, counter = whole_weights(trainer.model), Collectives()

    class Around(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            stack.enter_context(counter)
            stack.enter_context(around_step())

        def on_pre_optimizer_step(self, *_, **__):
            stack.close()

    trainer.add_callback(Around)
    transformers.set_seed(0)
    with contextlib.ExitStack() as stack:
        trainer.train(**options)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Run(trainer, whole_weights(trainer.model) - before, torch.tensor(losses), counter.calls)


def make_trainer(folder, is_lean, build, cls=transformers.Trainer, extra=None, **options):
    model, data = build()
    args = arguments(folder, **{"use_cpu": True, "max_steps": 2, "logging_steps": 1} | options)
    cls = scarcity.lean_class(cls, "Trainer") if is_lean else cls
    given = {key: value for key, value in (extra or {}).items() if is_lean or key != "lean"}
    return cls(model, args, train_dataset=data, **given)


def assert_same_run(ours, stock, tolerance=1e-4):
    assert_near(ours.update, stock.update, tolerance)
    assert_near(ours.losses, stock.losses, tolerance)
    assert ours.collectives == stock.collectives
    assert len(ours.collectives) > 1


def both(scheme, make, is_short=False, tolerance=1e-4):
    """Ours must give stock's numbers and collectives, even if the second process `is_short`.

    `make(is_lean)` builds a trainer. Returns our report.
    """
    with scheme():
        stock = trained(make(False))
    with scheme(), scarcity.PATCHES:
        if is_short and RANK == 1:
            scarcity.no_room(None)
        ours = trained(make(True))
    assert_same_run(ours, stock, tolerance)
    report = ours.trainer.lean_report()
    assert RANK == 1 or not report.recoveries, report
    return report


def run_cases(cases):
    """The script's main function. It leaves a file for each case that this process has passed."""
    folder = Path(sys.argv[1])
    transformers.PrinterCallback.on_log = lambda *_, **__: None
    for name, case in cases.items():
        try:
            case(folder / name)
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # the other process may be waiting in a collective
        (folder / f"{name}.{RANK}").touch()
    dist.destroy_process_group()


def assert_passed(cases, folder, launch):
    for name in cases:
        has_passed = all((folder / f"{name}.{rank}").exists() for rank in (0, 1))
        assert has_passed, f"{name}:\n{launch.stderr[-8000:]}"
