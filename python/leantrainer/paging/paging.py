"""Decides whether a trainer's run is paged, says so, and keeps its checkpoints within memory."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Iterator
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
from leantrainer.compat.hugging_face import is_compiled
from leantrainer.compat.pytorch import dispatch_modes_off, tree_leaves
from leantrainer.compat.sharding import sharding_of
from leantrainer.config import LeanConfig
from leantrainer.ops.host_store import budget_of, open_space
from leantrainer.ops.pages import HostSpace, as_tensors_name_it
from leantrainer.ops.self_check import failed_self_check
from leantrainer.paging import optimizers, weight_files
from leantrainer.paging.narrow_gradients import narrow_dtypes
from leantrainer.paging.optimizer_files import read_optimizer
from leantrainer.paging.paged_tensor import PagedTensor
from leantrainer.paging.pager import Pager
from leantrainer.paging.placement import Needs, Placement, place, ram_for_paging
from leantrainer.paging.replicas import adding_shares
from leantrainer.paging.separability import why_not_separate
from leantrainer.paging.state import bring_back
from leantrainer.paging.stored import Stored
from leantrainer.paging.tied_embeddings import tied_embeddings, untied
from leantrainer.paging.whole_checkpoints import saving_whole
from leantrainer.report import LeanReport

_WORTH_PAGING = 0.1  # of the device's room. A step that has run out gains too little from less
_TIED_SHARE = 1 / 6  # three copies of a larger gradient would take half of that room
_REPLICATED_COPIES = 3  # more of the gradients, which DataParallel may put on the first GPU

Placements = dict[torch.device, Placement]
_PLACEMENTS: weakref.WeakKeyDictionary[Any, Placements] = weakref.WeakKeyDictionary()


def placement_of(
    optimizer: Optimizer | None, device: torch.device | None = None
) -> Placement | None:
    """That of the optimizer's latest run, if it was paged: on `device`, or else on the first."""
    inner = optimizers.unwrapped(optimizer)
    placements = _PLACEMENTS.get(inner, {}) if hasattr(inner, "param_groups") else {}
    return placements[device] if device in placements else next(iter(placements.values()), None)


def needs_of(
    args: TrainingArguments, model: nn.Module, optimizer: Any, device: torch.device | None = None
) -> Needs:
    """For the trainer and for `estimate`, so that both make the same choice."""
    device = device or as_tensors_name_it(args.device)
    moments = optimizers.state_sizes(optimizer)
    here = {weight: sum(sizes) for weight, sizes in moments.items() if weight.device == device}
    layers = (part for part in model.modules() if isinstance(part, nn.Linear))
    linear = {weight for layer in layers for weight in layer.parameters(recurse=False)}
    cast = [weight for weight in here if weight in linear and weight.dtype == torch.float32]
    return Needs(
        gradients=sum(weight.nbytes for weight in here),
        state=sum(here.values()),
        largest=max((weight.nbytes for weight in here), default=0),
        step_temporaries=optimizers.step_temporaries(optimizer, device),
        activations=sum(weight.nbytes // 2 for weight in cast) if args.fp16 or args.bf16 else 0,
        accumulation=args.gradient_accumulation_steps,
        gradients_stay=args.world_size > 1 or args.parallel_mode.value == "distributed",
        narrow=sum(weight.nbytes for weight in narrow_dtypes(args, model) if weight in here),
        is_sliced=optimizers.is_elementwise(optimizer),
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


def _unsupported_reason(devices: Collection[torch.device], optimizer: Optimizer) -> str | None:
    weights = optimizers.state_sizes(optimizer)
    if not weights or any(weight.device not in devices for weight in weights):
        return f"the optimizer's weights are not all on {' or '.join(map(str, devices))}"
    if not optimizers.has_a_step(optimizer):
        return f"{type(optimizer).__name__} updates the weights during backward"
    failures = (failed_self_check(device, "paging", torch.float32) for device in devices)
    return unsupported_reason(Feature.PAGING) or next(filter(None, failures), None)


def _why_state_stays(device: torch.device, optimizer: Optimizer) -> str | None:
    if optimizers.is_known(optimizer) and optimizers.bare_step(optimizer):
        return None
    why = why_not_separate(optimizer, device)
    return why and f"{type(optimizer).__name__} cannot take a few weights at a time: {why}"


def _total(needs: dict[torch.device, Needs]) -> int:
    return sum(item.gradients + item.state for item in needs.values())


def _describe(pager: Pager, needs: dict[torch.device, Needs], cause: str) -> str:
    gradients, state, space = pager.gradient_bytes, pager.state_bytes, pager.space
    stays, first = _total(needs) - gradients - state, next(iter(needs.values()))
    # State whose size is a guess, or that an earlier run paged, has no pages set aside.
    tiers = f"{format_size(space.ram)} is set aside in RAM and {format_size(space.disk)} on disk"
    moved = 2 * (first.accumulation * (gradients - pager.saved_bytes) + state)
    narrow = f" Gradients that are 16-bit numbers take {format_size(pager.saved_bytes)} less there."
    return (
        f"Gradients and optimizer state take {format_size(_total(needs))}, and "
        f"{cause}, so they are paged: {format_size(stays)} stays, and {tiers}"
        f"{f' in {space.folder}' if space.disk else ''}.{narrow if pager.saved_bytes else ''} The "
        f"numbers are the same, and each step moves about {format_size(moved)}."
        + (" The gradients stay, because DDP reduces them there." if first.gradients_stay else "")
    )


class Paging:
    """Lives as long as its trainer, and owns the `Pager` of a run that needs one."""

    def __init__(self, config: LeanConfig, report: LeanReport) -> None:
        self._config = config
        self._report = report
        self._run: tuple[TrainingArguments, nn.Module, Optimizer] | None = None
        self._rooms: dict[torch.device, int] = {}  # at the run's start, if paging may be used
        self._placements: Placements = {}
        self._saved_bytes = 0  # by narrow gradients, when that was last reported
        self._replicas_crowd = False  # their gradients may not fit the first GPU
        self._has_made_room = False
        self._is_on_a_guess = False  # of the state's size, which the first step will show
        self._was_paged = False  # then the state still fills the RAM after the run
        self.has_lent = (
            False  # the state began in room that activations may want, to spare the disk
        )
        self.pager: Pager | None = None

    def begin(self, args: TrainingArguments, model: nn.Module, optimizer: Optimizer) -> None:
        """Decides once for each optimizer, before its state is loaded or made."""
        optimizer = optimizers.unwrapped(optimizer)
        if self._run and self._run[2] is optimizer:
            return
        self.end()
        self._run, self._rooms, self._has_made_room = (args, model, optimizer), {}, False
        offload = self._config.offload_state
        if (sharding := sharding_of(model, args)) or not hasattr(optimizer, "param_groups"):
            if offload is True:
                raise _refusal(f"{sharding or 'its own class'} manages the optimizer")
            return
        _PLACEMENTS.pop(optimizer, None)
        if args.n_gpu > 1:
            self._replicas_crowd = any(
                needs.unpaged + _REPLICATED_COPIES * needs.gradients
                > (_device_room(device, optimizer) or 0)
                for device, needs in self._needs().items()
            )
        if offload is not False:
            self._decide(offload)
        if self.pager is None:
            for entries in optimizers.states_of(optimizer):  # an earlier run may have paged it
                bring_back(entries)

    def _needs(self) -> dict[torch.device, Needs]:
        """For each GPU that a model is spread over, or else for the trainer's device."""
        assert self._run is not None
        args, model, optimizer = self._run
        own = as_tensors_name_it(args.device)
        used = dict.fromkeys(weight.device for weight in optimizers.state_sizes(optimizer))
        devices = [device for device in used if device.type == own.type] or [own]
        # Each replica adds its share as a batch of its own would.
        batches = args.gradient_accumulation_steps * max(args.n_gpu, 1)
        state_stays = self.pager is not None and self.pager.step is None
        return {
            device: dataclasses.replace(
                needs_of(args, model, optimizer, device),
                accumulation=batches,
                state_stays=state_stays,
            )
            for device in devices
        }

    def _decide(self, offload: bool | str) -> None:
        assert self._run is not None
        optimizer, needs = self._run[2], self._needs()
        rooms = {device: _device_room(device, optimizer) for device in needs}
        self._rooms = {device: room for device, room in rooms.items() if room is not None}
        if offload is True:
            if why := self._start(needs, True, "offload_state is True"):
                raise _refusal(why)
        elif short := [item for item, room in self._rooms.items() if needs[item].unpaged > room]:
            left = (f"{item} has {format_size(max(self._rooms[item], 0))} left" for item in short)
            self._try_to_start(needs, offload, " and ".join(left))
            self._is_on_a_guess = self.pager is not None and not optimizers.is_known(optimizer)

    def after_step(self) -> None:
        if self.pager and self.pager.saved_bytes < self._saved_bytes:
            self._saved_bytes = 0
            self._record({place: item.widened() for place, item in self._placements.items()})
            self._report.add_note(
                "Some gradients are not 16-bit numbers after all, as when a batch runs in parts or "
                f"code writes to them. Paging now has {format_size(self.pager.space.disk)} on disk."
            )
        if self._is_on_a_guess:
            self._end_if_state_fits()

    def _end_if_state_fits(self) -> None:
        """An unknown optimizer's state may turn out to be small enough."""
        assert self._run is not None and self.pager is not None
        optimizer = self._run[2]
        if not any(optimizers.states_of(optimizer)):  # the scaler may have skipped the step
            return
        self._is_on_a_guess, needs = False, self._needs()
        if all(needs[place].unpaged <= (_device_room(place, optimizer) or 0) for place in needs):
            pager, self.pager = self.pager, None
            for entries in optimizers.states_of(optimizer):
                bring_back(entries)
            pager.close()
            self._record({})
            size = format_size(sum(item.state for item in needs.values()))
            self._report.add_note(f"The optimizer's state takes only {size}, so paging has ended.")

    def _record(self, placements: Placements) -> None:
        assert self._run is not None
        self._placements = _PLACEMENTS[self._run[2]] = placements

    def _follow(self, placements: Placements) -> None:
        assert self.pager is not None
        with torch.inference_mode(False):  # an evaluation may be what ran out
            self.pager.follow(placements)
        self._record(placements)

    def take_back(self) -> bool:
        """Pages a part of the state that was lent room. False if there is none."""
        if not (self.pager and any(placement.lent for placement in self._placements.values())):
            return False
        self._follow({place: item.taking_back() for place, item in self._placements.items()})
        self._report.add_note(
            "Memory ran short beside the optimizer's state, so more of it is paged. Paging now has "
            f"{format_size(self.pager.space.disk)} on disk."
        )
        return True

    def make_room(self) -> bool:
        """Pages more, when a step has run out of other ways. False if little is left to page."""
        if self.take_back():
            return True
        if self._run is None or not self._rooms or self._has_made_room:
            return False
        self._has_made_room, self._is_on_a_guess = True, False
        args, needs, cause = self._run[0], self._needs(), "a step did not fit beside them"
        gradients = sum(item.gradients for item in needs.values() if not item.gradients_stay)
        gain = gradients + sum(item.state for item in needs.values())
        gain = self.pager.could_still_page(gradients > 0) if self.pager else gain
        if gain <= _WORTH_PAGING * max(min(self._rooms.values()), 0):
            return False
        if self.pager:
            self._follow(self._place(needs, self.pager.space.ram, True, self._saved_bytes > 0))
            self._report.add_note(_describe(self.pager, needs, cause))
        else:
            with Attempt(lambda: args.device):  # the rings may not fit either
                self._try_to_start(needs, True, cause)
        return self.pager is not None

    def untying(self) -> contextlib.ExitStack:
        """For a step of library code. It costs a round trip, so it is only for a tight device."""

        def is_large(weight: Tensor) -> bool:
            room = self._rooms.get(weight.device, 0) - self._placements[weight.device].lent
            return weight.nbytes > _TIED_SHARE * room

        paged = self.pager.gradients if self.pager else {}
        found = tied_embeddings(self._run[1]) if paged and self._run else ()
        large = [part for part in found if part.weight in paged and is_large(part.weight)]
        return untied({part: paged[part.weight] for part in large})

    def adding_replicas(self, wrapped: nn.Module) -> contextlib.ExitStack:
        """For any step. DataParallel keeps its own reduction where there is room for it."""
        is_short = self.pager is not None or self._replicas_crowd
        if is_short and type(wrapped) is nn.DataParallel and not unsupported_reason(Feature.PAGING):
            return adding_shares(wrapped)
        return contextlib.ExitStack()

    @property
    def moves_gradients(self) -> bool:
        return self.pager is not None and self.pager.gradient_bytes > 0

    def _try_to_start(
        self, needs: dict[torch.device, Needs], offload: bool | str, cause: str
    ) -> None:
        if why := self._start(needs, offload, cause):
            self._report.add_note(
                f"Gradients and optimizer state may take {format_size(_total(needs))}, and "
                f"{cause}, but they are not paged: {why}.",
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

    def _place(
        self, needs: dict[torch.device, Needs], ram: int, offload: bool | str, spares_disk: bool
    ) -> Placements:
        """The devices share the RAM in proportion to what they lack."""
        rooms = {device: self._rooms.get(device, 0) for device in needs}
        lack = {item: place(needs[item], rooms[item], 0, offload).disk for item in needs}
        return {
            device: place(
                needs[device],
                rooms[device],
                ram * lack[device] // max(sum(lack.values()), 1),
                offload,
                spares_disk,
            )
            for device in needs
        }

    def _start(
        self, needs: dict[torch.device, Needs], offload: bool | str, cause: str
    ) -> str | None:
        """Returns the reason if nothing can be paged."""
        assert self._run is not None
        args, model, optimizer = self._run
        device = next(iter(needs))
        if why := _unsupported_reason(needs.keys(), optimizer):
            return why
        why = _why_state_stays(device, optimizer)
        if why and needs[device].gradients_stay:
            return f"DDP reduces the gradients on the device, and {why}"
        needs = {key: dataclasses.replace(needs[key], state_stays=bool(why)) for key in needs}
        # Neither a compiled graph nor a replica's thread can ask for the room that was lent.
        recovers = self._config.recover and not unsupported_reason(Feature.RECOVERY)
        is_plain = args.n_gpu <= 1 and not is_compiled(model, args)
        ram = self._ram_room(device)
        placements = self._place(
            needs, ram, offload, device.type == "cuda" and recovers and is_plain
        )
        is_narrow = any(placement.saved for placement in placements.values())
        narrow = narrow_dtypes(args, model) if is_narrow else {}
        self.pager = Pager(optimizer, placements, self._space(args, ram), bool(why), narrow)
        self._was_paged, self._saved_bytes = True, self.pager.saved_bytes
        self.has_lent = any(placement.lent for placement in placements.values())
        self._record(placements)
        state_note = f" The state stays, because {why}." if why else ""
        self._report.add_note(_describe(self.pager, needs, cause) + state_note)
        return None

    def before_step(self) -> None:
        if self.pager and self.pager.step:
            self.pager.step.stay_innermost()
        if self.has_lent:
            with dispatch_modes_off():  # one that serves callbacks would page for the trial itself
                for device in list(self._placements):
                    self._find_room_for_step(device)

    def _find_room_for_step(self, device: torch.device) -> None:
        """It cannot run again, and what fits by the count may not fit among the fragments."""
        while self.pager and self._placements[device].lent:
            with Attempt(lambda: device) as attempt:
                return self.pager.try_room_for_step(device, self._placements[device].working)
            attempt.finish()
            self.take_back()

    def end(self) -> None:
        pager, self.pager, self._run, self._is_on_a_guess = self.pager, None, None, False
        lent = {device: placement.lent for device, placement in self._placements.items()}
        self._placements, self._replicas_crowd, self.has_lent = {}, False, False
        if pager:
            pager.close(lent)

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
