"""Decides when a trainer's weights are streamed, makes room for its batches, and says so."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainingArguments

from leantrainer.base import host
from leantrainer.base.batches import item_count
from leantrainer.base.gauges import capacity_bytes, free_bytes
from leantrainer.base.oom import Attempt, memory_held
from leantrainer.base.overrides import ForwardOverride
from leantrainer.base.sizes import format_size, parse_size
from leantrainer.compat import offloading
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.compat.rebinding import swapped
from leantrainer.compat.sharding import sharding_of
from leantrainer.config import LeanConfig
from leantrainer.ops.host_store import open_space
from leantrainer.ops.pages import HostSpace, as_tensors_name_it
from leantrainer.ops.self_check import failed_self_check
from leantrainer.paging.placement import ram_for_paging
from leantrainer.report import LeanReport
from leantrainer.schedule.layers import find_layers
from leantrainer.streaming import admission
from leantrainer.streaming.lost_adapters import draw_lost_adapters, lost_weights
from leantrainer.streaming.replicas import shares_in_turn
from leantrainer.streaming.residence import Home, Residence
from leantrainer.streaming.room import Work, needs_streaming, room_to_leave, work_of
from leantrainer.streaming.tensor import StreamedTensor

_WORTH_STREAMING = 0.1  # of the device. A step that has run out gains too little from less
_RELEASED_AT_ONCE = 1 / 16  # of the device, when an operation runs out
_NOTABLE_GROWTH = 1.25


def _without_cached_casts(_: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Autocast would keep its copy of each trained weight until the model returns."""
    torch.clear_autocast_cache()
    return forward(*args, **kwargs)


class Streaming:
    """Lives as long as its trainer. What it has streamed stays so for the model's own life."""

    def __init__(self, config: LeanConfig, report: LeanReport) -> None:
        self._config, self._report = config, report
        self._args: TrainingArguments | None = None
        self._is_admitting = False
        self._largest_batch = self._said_bytes = 0
        self._casting_layers: list[nn.Module] = []
        self._homes: weakref.WeakSet[Home] = weakref.WeakSet()  # of this trainer's models

    @property
    def _device(self) -> torch.device:
        default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return as_tensors_name_it(self._args.device if self._args else default)

    @property
    def moves_weights(self) -> bool:
        """Whether each pass through the model costs their copies."""
        return not all(home.is_resident for home in self._homes)

    @property
    def _gpus(self) -> set[Residence]:
        return {home.gpu for home in self._homes}

    def _follow(self, model: nn.Module) -> None:
        self._homes |= {w.home for w in model.parameters() if isinstance(w, StreamedTensor)}

    def _free(self, device: torch.device) -> int:
        limit = self._config.memory_limit_bytes or math.inf
        return int(min(free_bytes(device), limit - memory_held(device)))

    def _capacity(self, device: torch.device) -> int:
        return int(min(capacity_bytes(device), self._config.memory_limit_bytes or math.inf))

    def _why_not(self, model: nn.Module) -> str | None:
        device, args = self._device, self._args
        if not self._config.recover:
            return "recover is False"
        if scheme := args and sharding_of(model, args):
            return f"{scheme} places them"
        if device.type == "cpu":
            return unsupported_reason(Feature.STREAMING)
        if device.type != "cuda":
            return f"the device is {device}"
        if args and args.world_size > 1:
            return "DDP needs them on the GPU"
        why = unsupported_reason(Feature.STREAMING)
        return why or failed_self_check(device, "paging", torch.float32)

    def _space(self, given_up: int) -> HostSpace:
        if self._device.type == "cpu":
            ram = 0
        elif self._config.host_memory is not None:
            ram = parse_size(self._config.host_memory, "host_memory")
        else:
            ram = ram_for_paging(host.available_memory() + given_up)
        folder = self._args.output_dir if self._args else None
        return open_space(self._config, folder, self._report, ram)

    def _move_to_files(self, model: nn.Module) -> None:
        if moved := admission.move_to_files(model, space := self._space(0)):
            self._report.add_note(
                f"The weights do not fit in RAM, so {format_size(moved)} of them are kept on disk "
                f"in {space.folder}, and read as they are needed. The numbers are the same."
            )

    def _start(self, model: nn.Module) -> bool:
        """False if the weights may not be streamed."""
        with Attempt(lambda: self._device, self._device.type == "cuda") as attempt:
            return self._stream(model)
        attempt.finish()
        admission.take_back(model, self._capacity(self._device))
        return self._stream(model)

    def _stream(self, model: nn.Module) -> bool:
        if why := self._why_not(model):
            if self._config.recover:
                self._report.add_note(f"The weights may not fit, but are not streamed: {why}.")
            return False
        device = self._device
        others = {weight.device for weight in model.parameters() if weight.is_cuda} - {device}
        with swapped(self, "_is_admitting", True):
            if device.type == "cpu":
                self._move_to_files(model)
            else:
                for place in (device, *others):  # the first takes all that is on the host
                    capacity, free = self._capacity(place), functools.partial(self._free, place)
                    gpu = admission.Gpu(place, capacity, free, self._config.scratch_bytes)
                    admission.stream_to_gpu(model, gpu, self._space)
            offloading.end_offloading(model, device, is_spread=bool(others))
            self._follow(model)
            if lost_weights(model) and not draw_lost_adapters(model):
                self._report.add_note(
                    "PEFT keeps no values for the adapters of offloaded layers, so they were drawn "
                    "again from the seed. They are a fitting model's if the seed was set just "
                    "before they were added. Any values that you loaded into them are gone: to "
                    "keep those, load the model without device_map."
                )
        return True

    def admit(self, model: Any, more: int = 0) -> None:
        """Streams a model that is offloaded or would not fit, with `more` bytes still to come."""
        if self._is_admitting or not isinstance(model, nn.Module):
            return
        if self._args and sharding_of(model, self._args):
            return  # only a share of it will come to this device
        self._follow(model)
        if offloading.is_offloaded(model) or lost_weights(model) or self._is_too_large(model, more):
            self._start(model)

    def _can_make_way(self, model: nn.Module) -> bool:
        is_large = any(map(admission.is_streamable, model.parameters()))
        return is_large and self._config.recover and not self._is_admitting

    def _is_too_large(self, model: nn.Module, more: int) -> bool:
        device = self._device
        if device.type != "cuda":
            return device.type == "cpu" and admission.bytes_in_ram(model) > -self._free(device) >= 0
        weights = [w for w in model.parameters() if w.is_cpu or w.device == device]
        size = sum(weight.nbytes for weight in weights if admission.is_streamable(weight))
        arriving = sum(weight.nbytes for weight in weights if weight.is_cpu)
        is_notable = size > (0 if arriving else _WORTH_STREAMING * self._capacity(device))
        return is_notable and needs_streaming(size, self._free(device) - more - arriving)

    @contextlib.contextmanager
    def constructing(self, args: Any, given: list[Any]) -> Iterator[None]:
        """A constructor may load models by name, add adapters to them, and move each one whole."""
        self._args = args if isinstance(args, TrainingArguments) else None
        to, load = nn.Module.to, vars(PreTrainedModel)["from_pretrained"].__func__

        @functools.wraps(to)
        def move(model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
            places = [x for x in (*args, kwargs.get("device")) if isinstance(x, str | torch.device)]
            if places and torch.device(places[0]).type == "cuda" == self._device.type:
                self.admit(model)
                may_stream = functools.partial(self._can_make_way, model)
                with Attempt(lambda: self._device, may_stream) as attempt:
                    return to(model, *args, **kwargs)
                attempt.finish()  # the allocator's blocks have taken more than the weights' bytes
                self._start(model)
            return to(model, *args, **kwargs)

        @functools.wraps(load)
        def loaded(*args: Any, **kwargs: Any) -> Any:
            with Attempt(lambda: self._device, bool(self._gpus)) as attempt:
                model = load(*args, **kwargs)
            if attempt.finish():  # an earlier model has taken the room that this one was given
                for gpu in self._gpus:
                    gpu.release(math.inf)
                model = load(*args, **kwargs)
            if isinstance(model, nn.Module) and offloading.is_offloaded(model):
                self.admit(model)
            return model

        for model in given:
            self.admit(model)
        with (
            swapped(nn.Module, "to", move),
            swapped(PreTrainedModel, "from_pretrained", classmethod(loaded)),
        ):
            yield

    def begin(self, args: TrainingArguments, model: nn.Module | None, more: int = 0) -> None:
        """Before a run or an evaluation. A search has no model between its trials."""
        self._args = args
        if model is None:
            return
        self.admit(model, more)
        trained = _trained_homes(model)
        self._casting_layers = [layer.module for layer in find_layers([model])] if trained else []

    def _leave_room(self, work: Work) -> None:
        scratch, is_streaming = self._config.scratch_bytes, self.moves_weights
        for gpu in self._gpus:
            visit, free = gpu.largest_visit, self._free(gpu.device)
            gpu.kept_free = room_to_leave(work, visit, scratch, self._capacity(gpu.device))
            if is_streaming or free < visit:  # or a step may yet fit beside all the weights
                gpu.release(gpu.kept_free - gpu.visiting_bytes - free)

    def begin_training(self, model: nn.Module) -> None:
        """It comes before paging decides, and so leaves that its room."""
        self._largest_batch = 0
        self._follow(model)  # widening has given the trained weights new homes
        if self._gpus:
            self._leave_room(work_of(model, None, training=True))
        for home in _trained_homes(model):  # a disk that filled in an update would leave half of it
            if not home.is_resident:
                home.reserve_pages()

    def before_batch(self, model: nn.Module, batch: Any, runs_once: bool) -> None:
        """A step that cannot run again must be able to send weights away while it runs."""
        if (size := max(item_count(batch), 1)) <= self._largest_batch:
            return
        self._largest_batch, device = size, self._device
        may_start = runs_once and self._args is not None and self._args.n_gpu == 1
        if device.type != "cuda" or not (self._gpus or may_start):
            return
        work, capacity = work_of(model, batch, model.training), self._capacity(device)
        free = self._free(device)
        is_tight = free < room_to_leave(work, 0, self._config.scratch_bytes, capacity)
        if may_start and is_tight and self._is_worth_starting(model, free):
            self._start(model)
        self._leave_room(work)
        self._say()

    def _is_worth_starting(self, model: nn.Module, least: int = 0) -> bool:
        """Whether that would let a notable share of the device go, and more than `least`."""
        device, capacity = self._device, self._capacity(self._device)
        if device.type == "cpu":
            size = admission.bytes_in_ram(model)
        else:
            layers = admission.layers_to_stream(model, capacity)
            size = sum(w.nbytes for layer in layers for w in layer if w.device == device)
        return size > max(_WORTH_STREAMING * capacity, least) and not self._why_not(model)

    def release_some(self) -> bool:
        """For an operation that has run out, in the middle of a step."""
        gpus = self._gpus
        freed = [gpu.release(_RELEASED_AT_ONCE * self._capacity(gpu.device)) for gpu in gpus]
        self._say()
        return any(freed)

    def make_room(self, model: nn.Module, batch: Any) -> bool:
        """When a step has run out of other ways, and is to run again. False if it gains little."""
        has_started = self._is_worth_starting(model) and self._start(model)
        has_freed = self.release_some()
        self._largest_batch = 0
        self.before_batch(model, batch, False)
        return has_freed or (has_started and self._device.type == "cpu")

    def around_step(self, wrapped: nn.Module) -> contextlib.ExitStack:
        """`wrapped` is the model as the step calls it."""
        stack = contextlib.ExitStack()
        for gpu in self._gpus:
            stack.enter_context(swapped(gpu, "is_in_step", True))
        for layer in self._casting_layers:
            stack.enter_context(ForwardOverride(layer, _without_cached_casts))
        if isinstance(wrapped, nn.DataParallel) and any(map(_is_streamed, wrapped.parameters())):
            note = "DataParallel cannot copy streamed weights, so the first GPU does all the work."
            self._report.add_note(note)
            stack.enter_context(shares_in_turn(wrapped))
        return stack

    def _say(self) -> None:
        away = [home for home in self._homes if not home.is_resident]
        size = sum(home.nbytes for home in away)
        if size <= _NOTABLE_GROWTH * self._said_bytes:
            return
        self._said_bytes = size
        places: dict[str, Callable[[Any], bool]] = {
            "RAM": lambda pages: pages and not pages.on_disk,
            "the model's own files": lambda pages: not pages,
            f"disk in {away[0].space.folder}": lambda pages: pages and pages.on_disk,
        }
        sizes = {at: sum(h.nbytes for h in away if test(h.pages)) for at, test in places.items()}
        sources = " and ".join(f"{format_size(n)} from {at}" for at, n in sizes.items() if n)
        self._report.add_note(
            f"The weights do not all fit on {self._device} beside a batch, so some are streamed: "
            f"{sources}. The numbers are the same, and a batch of training moves about "
            f"{format_size(2 * size)}."
        )


def _trained_homes(model: nn.Module) -> list[Home]:
    return [w.home for w in model.parameters() if isinstance(w, StreamedTensor) and w.requires_grad]


def _is_streamed(weight: Tensor) -> bool:
    return isinstance(weight, StreamedTensor)
