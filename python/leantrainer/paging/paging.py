"""Decides whether a trainer's run is paged, says so, and keeps its checkpoints within memory."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer, TrainingArguments

from leantrainer.base import host
from leantrainer.base.gauges import open_gauge
from leantrainer.base.oom import Attempt
from leantrainer.base.sizes import format_size, parse_size
from leantrainer.compat import paging as compat
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.compat.pytorch import tree_leaves
from leantrainer.compat.sharding import sharding_of
from leantrainer.config import LeanConfig
from leantrainer.ops.host_store import budget_of, open_space
from leantrainer.ops.pages import HostSpace, as_tensors_name_it
from leantrainer.ops.self_check import failed_self_check
from leantrainer.paging import optimizers, weight_files
from leantrainer.paging.optimizer_files import read_optimizer
from leantrainer.paging.paged_tensor import PagedTensor
from leantrainer.paging.pager import Pager
from leantrainer.paging.placement import Needs, Placement, place, ram_for_paging
from leantrainer.paging.separability import why_not_separate
from leantrainer.paging.state import bring_back
from leantrainer.paging.stored import Stored
from leantrainer.paging.tied_embeddings import tied_embeddings, untied
from leantrainer.paging.whole_checkpoints import saving_whole
from leantrainer.report import LeanReport

_WORTH_PAGING = 0.1  # of the device's room. A step that has run out gains too little from less
_TIED_SHARE = 1 / 6  # three copies of a larger gradient would take half of that room
_PLACEMENTS: weakref.WeakKeyDictionary[Any, Placement] = weakref.WeakKeyDictionary()


def placement_of(optimizer: Optimizer | None) -> Placement | None:
    """That of the optimizer's latest run, if it was paged."""
    inner = optimizers.unwrapped(optimizer)
    return _PLACEMENTS.get(inner) if hasattr(inner, "param_groups") else None


def needs_of(args: TrainingArguments, model: nn.Module, optimizer: Any) -> Needs:
    """For the trainer and for `estimate`, so that both make the same choice."""
    device = as_tensors_name_it(args.device)
    moments = optimizers.state_sizes(optimizer)
    here = {weight: sum(sizes) for weight, sizes in moments.items() if weight.device == device}
    layers = (part for part in model.modules() if isinstance(part, nn.Linear))
    linear = {weight for layer in layers for weight in layer.parameters(recurse=False)}
    cast = [weight for weight in here if weight in linear and weight.dtype == torch.float32]
    return Needs(
        gradients=sum(weight.nbytes for weight in here),
        state=sum(here.values()),
        largest=max((weight.nbytes for weight in here), default=0),
        step_temporaries=optimizers.step_temporaries(optimizer),
        activations=sum(weight.nbytes // 2 for weight in cast) if args.fp16 or args.bf16 else 0,
        accumulation=args.gradient_accumulation_steps,
        gradients_stay=args.world_size > 1 or args.parallel_mode.value == "distributed",
    )


def _device_room(device: torch.device, optimizer: Optimizer) -> int | None:
    """What there is for gradients, state and activations. None if the device does not say."""
    gauge = open_gauge(device)
    if gauge is None:
        return None
    with contextlib.closing(gauge):
        free = gauge.limit() - gauge.in_use()
    held = [value for entries in optimizers.states_of(optimizer) for value in entries.values()]
    held += [weight.grad for _, weight in optimizers.weights_of(optimizer)]
    dense = [item for item in held if type(item) is Tensor and item.layout == torch.strided]
    share = free // host.local_processes() if device.type == "cpu" else free
    return share + sum(item.nbytes for item in dense if item.device == device)


def _unsupported_reason(device: torch.device, optimizer: Optimizer) -> str | None:
    weights = optimizers.state_sizes(optimizer)
    if not weights or any(weight.device != device for weight in weights):
        return f"the optimizer's weights are not all on {device}"
    if not optimizers.has_a_step(optimizer):
        return f"{type(optimizer).__name__} updates the weights during backward"
    return unsupported_reason(Feature.PAGING) or failed_self_check(device, "paging", torch.float32)


def _why_state_stays(device: torch.device, optimizer: Optimizer) -> str | None:
    if optimizers.is_known(optimizer) and optimizers.bare_step(optimizer):
        return None
    why = why_not_separate(optimizer, device)
    return why and f"{type(optimizer).__name__} cannot take a few weights at a time: {why}"


def _describe(pager: Pager, needs: Needs, cause: str) -> str:
    gradients, state, space = pager.gradient_bytes, pager.state_bytes, pager.space
    stays = needs.gradients + needs.state - gradients - state
    # State whose size is a guess, or that an earlier run paged, has no pages set aside.
    tiers = f"{format_size(space.ram)} is set aside in RAM and {format_size(space.disk)} on disk"
    moved = 2 * (needs.accumulation * gradients + state)
    return (
        f"Gradients and optimizer state take {format_size(needs.gradients + needs.state)}, and "
        f"{cause}, so they are paged: {format_size(stays)} stays, and {tiers}"
        f"{f' in {space.folder}' if space.disk else ''}. The numbers are the same, and each step "
        f"moves about {format_size(moved)}."
        + (" The gradients stay, because DDP reduces them there." if needs.gradients_stay else "")
    )


class Paging:
    """Lives as long as its trainer, and owns the `Pager` of a run that needs one."""

    def __init__(self, config: LeanConfig, report: LeanReport) -> None:
        self._config = config
        self._report = report
        self._run: tuple[TrainingArguments, nn.Module, Optimizer] | None = None
        self._room: int | None = None  # of the device at the run's start, if paging may be used
        self._has_made_room = False
        self._is_on_a_guess = False  # of the state's size, which the first step will show
        self._was_paged = False  # then the state still fills the RAM after the run
        self.pager: Pager | None = None

    def begin(self, args: TrainingArguments, model: nn.Module, optimizer: Optimizer) -> None:
        """Decides once for each optimizer, before its state is loaded or made."""
        optimizer = optimizers.unwrapped(optimizer)
        if self._run and self._run[2] is optimizer:
            return
        self.end()
        self._run, self._room, self._has_made_room = (args, model, optimizer), None, False
        offload = self._config.offload_state
        if (sharding := sharding_of(model, args)) or not hasattr(optimizer, "param_groups"):
            if offload is True:
                raise _refusal(f"{sharding or 'its own class'} manages the optimizer")
            return
        _PLACEMENTS.pop(optimizer, None)
        if offload is not False:
            self._decide(offload)
        if self.pager is None:
            for entries in optimizers.states_of(optimizer):  # an earlier run may have paged it
                bring_back(entries)

    def _decide(self, offload: bool | str) -> None:
        assert self._run is not None
        args, model, optimizer = self._run
        device = as_tensors_name_it(args.device)
        room, needs = _device_room(device, optimizer), needs_of(args, model, optimizer)
        self._room = room
        if offload is True:
            if why := self._start(needs, room or 0, True, "offload_state is True"):
                raise _refusal(why)
        elif room is not None and needs.unpaged > room:
            self._try_to_start(
                needs, room, offload, f"{device} has {format_size(max(room, 0))} left"
            )
            self._is_on_a_guess = self.pager is not None and not optimizers.is_known(optimizer)

    def after_step(self) -> None:
        """Stops paging if an unknown optimizer's state turns out to be small enough."""
        if not (self._is_on_a_guess and self.pager and self._run):
            return
        args, model, optimizer = self._run
        if not any(optimizers.states_of(optimizer)):  # the scaler may have skipped the step
            return
        self._is_on_a_guess = False
        needs = needs_of(args, model, optimizer)
        if needs.unpaged <= (_device_room(self.pager.queue.device, optimizer) or 0):
            pager, self.pager = self.pager, None
            for entries in optimizers.states_of(optimizer):
                bring_back(entries)
            pager.close()
            del _PLACEMENTS[optimizer]
            size = format_size(needs.state)
            self._report.add_note(f"The optimizer's state takes only {size}, so paging has ended.")

    def make_room(self) -> bool:
        """Pages all that it can, when a step has run out of other ways. False if that is little."""
        if self._run is None or self._room is None or self._has_made_room:
            return False
        self._has_made_room, self._is_on_a_guess = True, False
        args, model, optimizer = self._run
        needs, cause = needs_of(args, model, optimizer), "a step did not fit beside them"
        gradients = 0 if needs.gradients_stay else needs.gradients
        gain = self.pager.could_still_page(gradients > 0) if self.pager else gradients + needs.state
        if gain <= _WORTH_PAGING * max(self._room, 0):
            return False
        if self.pager:
            needs = dataclasses.replace(needs, state_stays=self.pager.step is None)
            self.pager.keep(needs.gradients - gradients, 0)
            _PLACEMENTS[optimizer] = place(needs, self._room, self.pager.space.ram, True)
            self._report.add_note(_describe(self.pager, needs, cause))
        else:
            with Attempt(lambda: args.device):  # the rings may not fit either
                self._try_to_start(needs, self._room, True, cause)
        return self.pager is not None

    def untying(self) -> contextlib.ExitStack:
        """For a step of library code. It costs a round trip, so it is only for a tight device."""
        paged = self.pager.gradients if self.pager else {}
        found = tied_embeddings(self._run[1]) if paged and self._run else ()
        most = _TIED_SHARE * (self._room or 0)
        large = [part for part in found if part.weight in paged and part.weight.nbytes > most]
        return untied({part: paged[part.weight] for part in large})

    @property
    def moves_gradients(self) -> bool:
        return self.pager is not None and self.pager.gradient_bytes > 0

    def _try_to_start(self, needs: Needs, room: int, offload: bool | str, cause: str) -> None:
        if why := self._start(needs, room, offload, cause):
            size = format_size(needs.gradients + needs.state)
            self._report.add_note(
                f"Gradients and optimizer state may take {size}, and {cause}, but they are not "
                f"paged: {why}.",
                topic=why,
            )

    def _ram_room(self, device: torch.device) -> int:
        if device.type == "cpu":
            return 0
        if self._config.host_memory is not None:
            return parse_size(self._config.host_memory, "host_memory")
        available, processes = host.available_memory(), host.local_processes()
        # Pages that are set aside but not yet written would still seem available to the others.
        budget_of(self._config, self._report).ram = available // processes
        return ram_for_paging(available, processes)

    def _space(self, args: TrainingArguments, ram: int) -> HostSpace:
        return open_space(self._config, args.output_dir, self._report, ram)

    def _start(self, needs: Needs, room: int, offload: bool | str, cause: str) -> str | None:
        """Returns the reason if nothing can be paged."""
        assert self._run is not None
        args, _, optimizer = self._run
        device = as_tensors_name_it(args.device)
        if why := _unsupported_reason(device, optimizer):
            return why
        why = _why_state_stays(device, optimizer)
        if why and needs.gradients_stay:
            return f"DDP reduces the gradients on the device, and {why}"
        needs, ram = dataclasses.replace(needs, state_stays=bool(why)), self._ram_room(device)
        placement, space = place(needs, room, ram, offload), self._space(args, ram)
        self.pager = Pager(optimizer, device, placement, space, needs.state_stays)
        self._was_paged, _PLACEMENTS[optimizer] = True, placement
        state_note = f" The state stays, because {why}." if why else ""
        self._report.add_note(_describe(self.pager, needs, cause) + state_note)
        return None

    def before_step(self) -> None:
        if self.pager and self.pager.step:
            self.pager.step.stay_innermost()

    def end(self) -> None:
        pager, self.pager, self._run, self._is_on_a_guess = self.pager, None, None, False
        if pager:
            pager.close()

    @contextlib.contextmanager
    def readers(self, args: TrainingArguments) -> Iterator[dict[str, Callable[..., Any]]]:
        """What stock's code is to read a checkpoint with, in place of the functions so named."""
        readers: dict[str, Callable[..., Any]] = {}
        if self._config.offload_state is not False:
            # Resuming reads the weights before anything is decided, so this acts only on a failure.
            disk = functools.partial(self._space, args, ram=0)
            readers[compat.READ_WEIGHTS] = functools.partial(weight_files.read_weights, disk)
        pager = self.pager if self.pager and self.pager.step else None
        if pager:
            reader = functools.partial(read_optimizer, pager.optimizer, pager.state)
            readers[compat.READ_OPTIMIZER] = reader
        yield readers
        for stored in _paged_state(pager.optimizer) if pager else ():
            stored.is_being_loaded = False

    def saving_weights(self) -> contextlib.AbstractContextManager[None]:
        if not self._was_paged:
            return contextlib.nullcontext()
        return compat.wrapped(compat.WRITE_WEIGHTS, weight_files.write_weights)

    def saving_checkpoint(self, trainer: Trainer, trial: Any) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(saving_whole(trainer, trial))
        if self.pager:
            stack.callback(_evict_state, self.pager.optimizer)
        return stack


def _paged_state(optimizer: Optimizer) -> list[Stored]:
    values = tree_leaves(optimizers.states_of(optimizer))
    return [value.stored for value in values if isinstance(value, PagedTensor)]


def _evict_state(optimizer: Optimizer) -> None:
    """`torch.save` has read all of it through its maps."""
    for stored in _paged_state(optimizer):
        stored.pages.evict()


def _refusal(why: str) -> ValueError:
    return ValueError(f"LeanConfig(offload_state=True) cannot be met: {why}.")
