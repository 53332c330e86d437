"""Says what takes the memory when nothing fits, and what would help."""

import math
import os
import re
import resource
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import TrainingArguments

from leantrainer.base.batches import row_count
from leantrainer.base.gauges import allowed_bytes
from leantrainer.base.host import available_memory
from leantrainer.base.model_facts import has_adapters, weight_bits
from leantrainer.base.nested import leaves
from leantrainer.base.oom import (
    Failure,
    LibraryError,
    OutOfMemoryError,
    memory_held,
    release_memory,
)
from leantrainer.base.sizes import format_size, parse_size
from leantrainer.base.streamed import bytes_away
from leantrainer.compat.sharding import local_bytes, sharding_of
from leantrainer.config import SMALL_SCRATCH, LeanConfig
from leantrainer.paging.optimizers import adam_state_to_come, states_of, unwrapped
from leantrainer.paging.paging import placement_of
from leantrainer.paging.placement import Placement
from leantrainer.safeguards.bf16 import advice_on_bf16
from leantrainer.schedule.independence import CUSTOM_LOSS

if TYPE_CHECKING:
    from leantrainer.estimation.memory_tracker import Counts

_NOTABLE = 0.1  # the share of the memory from which something is worth naming in the advice
_MOST_FOR_THE_DRIVER = 2**30  # a process's own context, which cannot be told from other processes
# cuBLAS takes a workspace from torch's allocator for each thread. On a CPU, Python itself counts.
_MOST_FOR_LIBRARIES = {"cuda": 2**27, "cpu": 2**31}
_SMALL_SCRATCH = parse_size(SMALL_SCRATCH, "scratch")
_OF_THE_HOST = re.compile(
    r"DefaultCPUAllocator|Unable to allocate|^MemoryError$|bad_alloc|HOST_ALLOCATION|host alloc"
)
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


class FailureContext(NamedTuple):
    doing: str
    training: bool
    tried: tuple[str, ...] = ()
    why_whole: str | None = None
    is_half_updated: bool = False
    count_in: Callable[[int], "Counts | None"] = lambda room: None
    why_once: str | None = None  # why the step was not run again
    is_within_training: bool = False  # for an evaluation
    batch: Any = None
    config: LeanConfig = LeanConfig()
    held_before: Mapping[torch.device, int] = {}  # the run began, and so by older objects

    @property
    def has_batch(self) -> bool:
        return bool(self.tried)

    @property
    def has_text(self) -> bool:
        names = self.batch if isinstance(self.batch, Mapping) else ()
        return any(str(name).endswith("input_ids") for name in names)


class MemoryBreakdown(NamedTuple):
    """What holds the memory of the device that ran out, in bytes."""

    capacity: int
    other_processes: int
    older_objects: int
    libraries: int  # with what the run has come to hold, such as the extension's buffers
    batch: int
    weights: int
    gradients: int  # like `optimizer`, without what is paged
    optimizer: int
    activations: int  # as far as the step got
    paging: Placement | None
    counts: "Counts | None" = None

    @property
    def free(self) -> int:
        taken = self.other_processes + self.older_objects + self.libraries + self.batch
        return max(self.capacity - taken, 0)

    @property
    def room_for_a_step(self) -> int:
        return self.free - self.weights - self.gradients - self.optimizer

    @property
    def needed(self) -> int:
        if self.counts is None:
            return self.weights + self.gradients + self.optimizer + self.activations
        return self.optimizer + max(self.counts.usage.peak, self.weights + self.activations)

    def step_sizes(self) -> dict[str, int]:
        if self.counts is None:
            return {"activations, until it failed": self.activations}
        usage = self.counts.usage
        sizes = {"activations": usage.activations, "logits": usage.logits}
        unexplained = self.activations - usage.activations - usage.logits
        return sizes | ({"other temporaries": unexplained} if unexplained > 0 else {})


def _bytes_on(device: torch.device, tensors: Iterable[Any]) -> int:
    here = [item for item in tensors if isinstance(item, Tensor) and item.device == device]
    return sum(map(local_bytes, here)) - bytes_away(here)


def is_spread(model: nn.Module) -> bool:
    return len({weight.device for weight in model.parameters() if weight.is_cuda}) > 1


def _state_of(optimizer: Any) -> list[Any]:
    return [value for entries in states_of(optimizer) for value in entries.values()]


def held_beside(model: nn.Module, optimizer: Optimizer | None, device: torch.device) -> int:
    """What this process holds there, other than the model, its gradients and its state."""
    gradients = (weight.grad for weight in model.parameters())
    own = (*model.parameters(), *model.buffers(), *gradients, *_state_of(optimizer))
    return max(memory_held(device) - _bytes_on(device, own), 0)


def _capacity_and_others(device: torch.device, held: int) -> tuple[int, int]:
    if device.type != "cuda":
        return held + available_memory(), 0
    try:
        free, total = torch.cuda.mem_get_info(device)
    except RuntimeError:  # too full even for a context
        free, total = 0, torch.cuda.get_device_properties(device).total_memory
    others = total - free - torch.cuda.memory_reserved(device)
    return min(total, allowed_bytes(device, total) + others), others


def memory_breakdown(
    model: nn.Module, optimizer: Optimizer | None, failure: Failure, context: FailureContext
) -> MemoryBreakdown:
    """Also drops the gradients, which are of a step that will not be finished."""
    device, training = failure.device, context.training
    partial_gradients = _bytes_on(device, (weight.grad for weight in model.parameters()))
    model.zero_grad()
    release_memory(device)
    held = memory_held(device)
    weights = [*model.parameters(), *model.buffers()]
    if is_spread(model):
        weights = [weight for weight in weights if weight.device == device]
    if paging := placement_of(optimizer, device):
        gradients = paging.gradients.device
        state_held = state_needed = paging.state.device + paging.working
    else:
        gradients = sum(local_bytes(weight) for weight in weights if weight.requires_grad)
        state_held = _bytes_on(device, _state_of(optimizer))
        state_needed = state_held + _bytes_on(device, adam_state_to_come(optimizer))
    unexplained = max(held - _bytes_on(device, weights) - state_held, 0)
    batch = min(_bytes_on(device, (leaf for _, leaf in leaves(context.batch))), unexplained)
    unexplained -= batch
    older = min(unexplained, context.held_before.get(device, unexplained))
    older = older if older > _MOST_FOR_LIBRARIES.get(device.type, math.inf) else 0
    return MemoryBreakdown(
        *_capacity_and_others(device, held),
        older_objects=older,
        libraries=unexplained - older,
        batch=batch,
        weights=sum(map(local_bytes, weights)) - bytes_away(weights),
        gradients=gradients if training else 0,
        optimizer=state_needed if training else state_held,
        activations=max(failure.held - held - partial_gradients, 0) + failure.requested,
        paging=paging,
    )


def _limit_that_ended_it(device: torch.device, config: LeanConfig) -> str | None:
    """The setting that holds this process back, while the device has room."""
    ours, setting = config.memory_limit_bytes, "LeanConfig(memory_limit=...)"
    if device.type != "cuda":
        return setting if resource.getrlimit(resource.RLIMIT_DATA)[0] == ours else None
    try:
        free, total = torch.cuda.mem_get_info(device)
    except RuntimeError:
        return None
    allowed = allowed_bytes(device, total)
    if allowed >= free + torch.cuda.memory_reserved(device):
        return None
    is_ours = ours is not None and math.isclose(allowed, ours, rel_tol=1e-3)
    return setting if is_ours else "torch.cuda.set_per_process_memory_fraction"


def _ways_to_more_memory(
    breakdown: MemoryBreakdown, context: FailureContext, failure: Failure
) -> Iterator[str]:
    others, older = breakdown.other_processes, breakdown.older_objects
    notable = _NOTABLE * (breakdown.free + older)
    if limit := _limit_that_ended_it(failure.device, context.config):
        yield f"Raise this process's limit, which {limit} sets."
    elif others > max(_NOTABLE * breakdown.capacity, _MOST_FOR_THE_DRIVER):
        yield f"Stop the other processes on the GPU (see nvidia-smi): {format_size(others)} more."
    if older > notable:
        yield (
            f"This process held {format_size(older)} besides the model before the run. Delete any "
            "earlier models, trainers and outputs that this run does not use, or restart."
        )
    settings = "".join(os.environ.get(name, "") for name in _ALLOCATOR_SETTINGS).replace(" ", "")
    if failure.fragments > notable and "expandable_segments:True" not in settings:
        yield (
            f"{format_size(failure.fragments)} was free, but in fragments. Restart with "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
        )


def _pageable(
    breakdown: MemoryBreakdown, context: FailureContext, args: TrainingArguments, model: nn.Module
) -> int:
    """What offload_state=True could still take off the device."""
    offload = context.config.offload_state
    if offload is True or sharding_of(model, args):
        return 0
    if offload == "auto" and context.has_batch and not context.why_once:
        return 0  # the last retry has paged all that it could
    state = breakdown.paging.state.device if breakdown.paging else breakdown.optimizer
    return state + (breakdown.gradients if args.world_size == 1 else 0)  # DDP keeps them


def _ways_to_less_state(
    breakdown: MemoryBreakdown,
    context: FailureContext,
    args: TrainingArguments,
    model: nn.Module,
    optimizer: Optimizer | None,
) -> Iterator[str]:
    if optimizer is None or not context.training or breakdown.weights >= breakdown.free:
        return
    notable = _NOTABLE * breakdown.needed
    is_light = re.search("Adafactor|SGD", type(unwrapped(optimizer)).__name__, re.IGNORECASE)
    if (pageable := _pageable(breakdown, context, args, model)) > notable:
        host = "RAM and disk" if args.device.type == "cuda" else "disk"
        yield (
            f"LeanConfig(offload_state=True) moves up to {format_size(pageable)} of "
            f"gradients and optimizer state to {host}, with the same results."
        )
    elif breakdown.optimizer > notable and not (breakdown.paging or is_light):
        size = format_size(breakdown.optimizer)
        yield f'Adafactor, as with optim="adafactor", saves nearly all of {size}.'
    if breakdown.gradients > notable:
        means = "Smaller adapters" if has_adapters(model) else "LoRA"
        size = format_size(breakdown.gradients + breakdown.optimizer)
        yield f"{means}, or freezing layers, would save up to {size}."


def _ways_to_smaller_weights(
    breakdown: MemoryBreakdown, context: FailureContext, model: nn.Module
) -> Iterator[str]:
    if breakdown.weights <= breakdown.free / 2:
        return
    bits = weight_bits(model)
    forms = ["16-bit"] if bits > 16 else []
    if bits > 4 and any(hasattr(part, "from_pretrained") for part in model.modules()):
        forms.append("4-bit")
    needs_lora = (context.training or context.is_within_training) and not has_adapters(model)
    narrower = f", or {'LoRA on ' if needs_lora else ''}{' or '.join(forms)} weights"
    yield f"Use a smaller model{narrower if forms else ''}."


def _ways_to_fewer_logits(breakdown: MemoryBreakdown, context: FailureContext) -> Iterator[str]:
    if breakdown.counts is None or breakdown.counts.usage.logits <= _NOTABLE * breakdown.needed:
        return
    logits, scratch = breakdown.counts.usage.logits, context.config.scratch_bytes
    size = format_size(logits)
    if not context.config.fuse_head:
        yield f"LeanConfig(fuse_head=True) computes the loss without its {size} of logits."
    elif scratch > _SMALL_SCRATCH and _SMALL_SCRATCH * 2 <= logits <= 3 * scratch:
        small = format_size(_SMALL_SCRATCH)
        yield f"A lower LeanConfig(scratch=...), such as {small}, shrinks the loss's {size}."


def _ways_to_fewer_rows(
    breakdown: MemoryBreakdown, context: FailureContext, args: TrainingArguments
) -> Iterator[str]:
    if context.why_whole == CUSTOM_LOSS and not context.config.split_custom_loss:
        yield "LeanConfig(split_custom_loss=True), if the loss is a mean over separate rows."
    setting = f"per_device_{'train' if context.training else 'eval'}_batch_size"
    examples = getattr(args, setting)
    counts = breakdown.counts
    is_one_too_many = counts and counts.length_that_fits and not counts.rows_that_fit
    if context.why_whole and examples > 1 and not is_one_too_many:
        # An example may be several rows, as a preference pair is.
        rows_each = math.ceil(row_count(context.batch) / (examples * max(args.n_gpu, 1)))
        fewer = counts.rows_that_fit // rows_each if counts else 0
        yield f"Lower {setting} to {fewer}." if 0 < fewer < examples else f"Lower {setting}."


def _ways_to_smaller_rows(breakdown: MemoryBreakdown, context: FailureContext) -> Iterator[str]:
    counts, room = breakdown.counts, format_size(breakdown.room_for_a_step)
    if counts and counts.length_that_fits:
        yield f"Shorten the longest inputs to {counts.length_that_fits} tokens."
    elif counts and counts.usage.peak + breakdown.optimizer <= breakdown.free / 2:
        yield (
            "The model's own step would fit. Look for a large allocation in the loss, a hook or "
            "a callback. If it grows with the inputs, make them smaller."
        )
    elif context.has_text:
        yield f"Shorten the longest inputs: their activations must fit in {room}."
    else:
        yield f"Use smaller inputs, if the model takes them: their activations must fit in {room}."


def _advice(
    breakdown: MemoryBreakdown,
    context: FailureContext,
    failure: Failure,
    args: TrainingArguments,
    model: nn.Module,
    optimizer: Optimizer | None,
) -> list[str]:
    advice = list(_ways_to_more_memory(breakdown, context, failure))
    if context.has_batch and (fp16 := advice_on_bf16(args, model)):
        advice.append(fp16)
    advice += _ways_to_less_state(breakdown, context, args, model, optimizer)
    advice += _ways_to_smaller_weights(breakdown, context, model)
    advice += _ways_to_fewer_logits(breakdown, context)
    if context.has_batch and breakdown.room_for_a_step > 0:
        advice += _ways_to_fewer_rows(breakdown, context, args)
        advice += _ways_to_smaller_rows(breakdown, context)
    return advice or ["Use a device with more memory, or a smaller model."]


def _description(
    breakdown: MemoryBreakdown, context: FailureContext, failure: Failure
) -> list[str]:
    sizes = {
        "weights": breakdown.weights,
        "gradients": breakdown.gradients,
        "optimizer": breakdown.optimizer,
        **breakdown.step_sizes(),
    }
    others = {
        "the batch": breakdown.batch,
        "other processes, and the driver": breakdown.other_processes,
        "older objects in this process": breakdown.older_objects,
        "libraries, and what the run keeps": breakdown.libraries,
    }
    sizes |= {name: size for name, size in others.items() if size}
    needed, free, capacity = map(
        format_size, (breakdown.needed, breakdown.free, breakdown.capacity)
    )
    verdict = f"it needs about {needed} or more, and {free} of {capacity} is free"
    if breakdown.needed <= breakdown.free:  # so the count has missed something
        verdict = f"{free} of {capacity} is free, and more than the parts below was asked for"
    shortage = "Not enough memory" if failure.is_certain else "Probably not enough memory"
    lines = [
        f"{shortage} on {failure.device} for {context.doing}: {verdict}.",
        *(f"  {name:<33}{format_size(size):>10}" for name, size in sizes.items()),
    ]
    if requested := failure.requested:
        lines.append(f"The allocation that failed was of {format_size(requested)}.")
    if paging := breakdown.paging:
        ram, disk = format_size(paging.ram), format_size(paging.disk)
        lines.append(f"Gradients and optimizer state are paged: {ram} in RAM, {disk} on disk.")
    return lines


def _about_the_host(
    breakdown: MemoryBreakdown, context: FailureContext, failure: Failure
) -> tuple[list[str], list[str]]:
    """A breakdown of the GPU would say nothing about it."""
    verdict = f"the host's RAM ran out, and not the memory of {failure.device}"
    advice = ["Look for a large array on the CPU in the data, the loss or a callback."]
    if breakdown.paging and breakdown.paging.ram:
        ram = format_size(breakdown.paging.ram)
        advice.append(f"A lower LeanConfig(host_memory=...) moves up to {ram} from RAM to disk.")
    return [f"Not enough memory for {context.doing}: {verdict}.", f"  {failure.message}"], advice


def _history(context: FailureContext) -> Iterator[str]:
    if context.tried:
        yield f"Tried: {'; '.join(context.tried)}."
    if context.why_whole:
        yield f"The batch was not split: {context.why_whole}."
    if context.why_once:
        yield f"The step was not run again: {context.why_once}."
    if context.is_half_updated:
        yield (
            "Some weights may have taken this step and others not: resume from a checkpoint, or "
            "load the model again."
        )


def _librarys_error(
    breakdown: MemoryBreakdown, context: FailureContext, failure: Failure
) -> LibraryError:
    doubt = (
        f"A shortage can give this error, but {format_size(breakdown.free)} is free on "
        f"{failure.device}, so the cause is probably something else."
    )
    error = LibraryError("\n".join([str(failure.cause), doubt, *_history(context)]))
    error.__cause__ = failure.cause
    return error


def explain(
    args: TrainingArguments,
    model: nn.Module,
    optimizer: Optimizer | None,
    failure: Failure,
    context: FailureContext,
) -> RuntimeError:
    breakdown = memory_breakdown(model, optimizer, failure, context)
    if failure.device.type == "cuda" and _OF_THE_HOST.search(failure.message):
        lines, advice = _about_the_host(breakdown, context, failure)
    else:
        if not context.has_batch:
            breakdown = breakdown._replace(activations=failure.requested)
        away = bytes_away(model.parameters())  # which the count takes to be there
        if counts := context.count_in(breakdown.free - breakdown.optimizer + away):
            usage = counts.usage._replace(peak=counts.usage.peak - away)
            breakdown = breakdown._replace(counts=counts._replace(usage=usage))
        if failure.had_plenty and breakdown.needed <= breakdown.free:
            return _librarys_error(breakdown, context, failure)
        lines = _description(breakdown, context, failure)
        advice = _advice(breakdown, context, failure, args, model, optimizer)
    lines += [*_history(context), "What would help:", *(f"  - {item}" for item in advice)]
    # A search for a batch size knows a shortage by the allocator's own words. Trainer's would
    # shrink the training batch for an evaluation's, and start again on trained weights.
    if not (context.is_within_training and args.auto_find_batch_size):
        lines.append(failure.message)
    error = OutOfMemoryError("\n".join(lines))
    error.__cause__ = failure.cause
    return error
