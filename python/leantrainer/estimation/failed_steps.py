"""Counts a step that ran out of memory: its need, and the rows and the length that would fit."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from leantrainer.base.batches import Batch, micro_batches, row_count, shortened
from leantrainer.compat.hugging_face import is_compiled
from leantrainer.config import LeanConfig
from leantrainer.estimation.dry_run import DryRun, Setup
from leantrainer.estimation.memory_tracker import Counts, Usage
from leantrainer.estimation.search import largest_that_fits, usable
from leantrainer.estimation.targets import gpu_arch
from leantrainer.paging.paging import placement_of
from leantrainer.schedule.plan import EVERY_LAYER, Schedule

# Of a step's own tensors. A GPU's allocator may put a gradient into a large block that was freed.
_STRANDED_SHARE = 0.25


def count_failure(
    dry_run: DryRun, batch: Batch, schedule: Schedule | None, room: int, gradient_room: int | None
) -> Counts:
    """An evaluation has no `schedule`. Gradients beyond `gradient_room` are paged."""

    def usage_of(part: Batch) -> Usage:
        if schedule is None:
            return dry_run.evaluate(part)[0]
        return dry_run.train(part, schedule, True, gradient_room)

    def need_of(part: Batch) -> int:
        usage = usage_of(part)
        stranded = _STRANDED_SHARE * max(usage.activations, usage.logits) if dry_run.is_gpu else 0
        return usage.peak + int(stranded)

    if gradient_room is not None:
        usage_of(batch)  # which finds the weights that learn, and so can be paged
        # A paged gradient stays until its copy is done, beside the next one.
        room -= 2 * max((weight.nbytes for weight in dry_run.learners), default=0)
    usage, room = usage_of(batch), usable(room)
    if usage.peak <= room:  # the memory went to something that the model alone does not show
        return Counts(usage)
    rows = largest_that_fits(
        lambda n: need_of(next(micro_batches(batch, n))), room, row_count(batch)
    )
    ids = batch.get("input_ids")
    if not (isinstance(ids, Tensor) and ids.dim() == 2):
        return Counts(usage, rows)
    length = largest_that_fits(lambda n: need_of(shortened(batch, n)), room, ids.shape[1])
    return Counts(usage, rows, length)


def count_failed_step(
    trainer: Trainer,
    config: LeanConfig,
    user_code: list[Any],
    batch: Batch,
    leanest: Schedule,
    training: bool,
    room: int,
) -> Counts | None:
    """`room` is what the optimizer leaves. None if this model cannot be counted."""
    args, accelerator, model = trainer.args, trainer.accelerator, trainer.model
    if (
        accelerator.num_processes > 1
        or len({w.device for w in model.parameters() if w.is_cuda}) > 1
    ):
        return None  # its forward may talk to the other devices, or only a part of it is here
    if any(isinstance(part, nn.Module) for part in user_code):
        return None  # counting would run the user's modules again
    autocast = torch.float16 if accelerator.scaler else torch.bfloat16 if args.bf16 else None
    # DataParallel goes without autocast, and gives each GPU its share of the rows.
    setup = Setup(config, gpu_arch(args.device), None if args.n_gpu > 1 else autocast)
    setup = setup._replace(has_single_gradients=not (user_code or is_compiled(model, args)))
    setup = setup._replace(offloads_all=True)
    rows = -(-leanest.rows // max(args.n_gpu, 1))
    schedule = Schedule(rows, 1, EVERY_LAYER, offloads=True, cuts_length=True) if training else None
    paged = placement_of(trainer.optimizer) if training else None
    try:
        part, gradient_room = (
            next(micro_batches(batch, rows)),
            paged.gradients.device if paged else None,
        )
        return count_failure(DryRun(model, setup), part, schedule, room, gradient_room)
    except Exception:  # any model can fail in any way without data, and the message says so
        return None
