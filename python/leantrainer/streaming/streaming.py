"""Decides when a trainer's weights are streamed, makes room for its batches, and says so."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainingArguments

from leantrainer.base import host
from leantrainer.base.batches import item_count
from leantrainer.base.gauges import capacity_bytes, free_bytes
from leantrainer.base.oom import memory_held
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
from leantrainer.streaming.lost_adapters import draw_lost_adapters
from leantrainer.streaming.residence import Home, Residence
from leantrainer.streaming.room import Work, needs_streaming, room_to_leave
from leantrainer.streaming.tensor import StreamedTensor

_WORTH_STREAMING = 0.1  # of the device. A step that has run out gains too little from less
_RELEASED_AT_ONCE = 1 / 16  # of the device, when an operation runs out
_NOTABLE_GROWTH = 1.25


def _without_cached_casts(_: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Autocast would keep its copy of each trained weight until the model returns."""
    torch.clear_autocast_cache()
    return forward(*args, **kwargs)


def _hidden_state(model: nn.Module, batch: Any) -> tuple[int, int]:
    """Its bytes and its rows, as far as a batch of tokens shows them."""
    items = batch.items() if isinstance(batch, Mapping) else ()
    ids = [x for key, x in items if str(key).endswith("input_ids") and isinstance(x, Tensor)]
    tables = [part.weight for part in model.modules() if isinstance(part, nn.Embedding)]
    if not (ids and tables):
        return 0, 1
    return sum(x.numel() for x in ids) * max(tables, key=len)[0].nbytes, len(ids[0])


class Streaming:
    """Lives as long as its trainer. What it has streamed stays so for the model's own life."""

    def __init__(self, config: LeanConfig, report: LeanReport) -> None:
        self._config, self._report = config, report
        self._args: TrainingArguments | None = None
        self._is_admitting = False
        self._largest_batch = self._said_bytes = 0
        self._casting_layers: list[nn.Module] = []

    @property
    def _device(self) -> torch.device:
        default = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        return as_tensors_name_it(self._args.device if self._args else default)

    @property
    def _residence(self) -> Residence | None:
        return Residence.on(self._device)

    @property
    def moves_weights(self) -> bool:
        """Whether each pass through the model costs their copies."""
        residence = self._residence
        return residence is not None and not all(home.is_resident for home in residence.homes)

    def _free(self) -> int:
        limit = self._config.memory_limit_bytes or math.inf
        return int(min(free_bytes(self._device), limit - memory_held(self._device)))

    def _capacity(self) -> int:
        return int(min(capacity_bytes(self._device), self._config.memory_limit_bytes or math.inf))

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

    def _start(self, model: nn.Module) -> bool:
        if why := self._why_not(model):
            if self._config.recover:
                self._report.add_note(f"The weights may not fit, but are not streamed: {why}.")
            return False
        device, sources = self._device, offloading.offloaded_sources(model)
        lost = [w for w in model.parameters() if w.is_meta and w not in sources] if sources else []
        is_spread = len({w.device for w in model.parameters() if w.is_cuda} | {device}) > 1
        del sources
        with swapped(self, "_is_admitting", True):
            if device.type == "cpu":
                size = format_size(admission.move_to_files(model, space := self._space(0)))
                self._report.add_note(
                    f"The weights do not fit in RAM, so {size} of them are kept on disk in "
                    f"{space.folder}, and read as they are needed. The numbers are the same."
                )
            else:
                gpu = admission.Gpu(
                    device, self._capacity(), self._free, self._config.scratch_bytes
                )
                admission.stream_to_gpu(model, gpu, self._space)
            offloading.end_offloading(model, device, is_spread)
            if lost and not draw_lost_adapters(model, lost):
                self._report.add_note(
                    "PEFT kept no values for the adapters of offloaded layers, so they were drawn "
                    "again, and may not be those that a model which fits would get. To keep them, "
                    "set the seed just before adding the adapters, or load without device_map."
                )
        return True

    def admit(self, model: Any, more: int = 0) -> None:
        """Streams a model that is offloaded or would not fit, with `more` bytes still to come."""
        if self._is_admitting or not isinstance(model, nn.Module):
            return
        if self._args and sharding_of(model, self._args):
            return  # only a share of it will come to this device
        if offloading.is_offloaded(model):
            self._start(model)
        elif self._device.type == "cpu":
            if 0 < admission.bytes_in_ram(model) > -self._free() >= 0:
                self._start(model)
        elif self._device.type == "cuda":
            weights = [w for w in model.parameters() if w.is_cpu or w.device == self._device]
            size = sum(weight.nbytes for weight in weights if admission.is_streamable(weight))
            free = self._free() - more - sum(weight.nbytes for weight in weights if weight.is_cpu)
            is_on_gpu = all(weight.is_cuda for weight in weights)
            is_notable = not is_on_gpu or size > _WORTH_STREAMING * self._capacity()
            if size and is_notable and needs_streaming(size, free):
                self._start(model)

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
            return to(model, *args, **kwargs)

        @functools.wraps(load)
        def loaded(*args: Any, **kwargs: Any) -> Any:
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

    def begin(self, args: TrainingArguments, model: nn.Module, more: int = 0) -> None:
        """Before a run or an evaluation."""
        self._args = args
        self.admit(model, more)
        trained = _trained_homes(model)
        self._casting_layers = [layer.module for layer in find_layers([model])] if trained else []

    def _leave_room(self, work: Work) -> None:
        if (residence := self._residence) is None:
            return
        visit, scratch = residence.largest_visit, self._config.scratch_bytes
        residence.kept_free = room_to_leave(work, visit, scratch, self._capacity())
        if self.moves_weights or self._free() < visit:  # or a step may yet fit without streaming
            residence.release(residence.kept_free - residence.visiting_bytes - self._free())

    def begin_training(self, model: nn.Module) -> None:
        """It comes before paging decides, and so leaves that its room."""
        self._largest_batch = 0
        self._leave_room(_training(model))
        for home in _trained_homes(model):  # a disk that filled in an update would leave half of it
            if home.pages is None and not home.is_resident:
                home.copy_from_file()

    def before_batch(self, model: nn.Module, batch: Any, runs_once: bool) -> None:
        """A step that cannot run again must be able to send weights away while it runs."""
        if (size := max(item_count(batch), 1)) <= self._largest_batch:
            return
        self._largest_batch = size
        if self._device.type != "cuda" or not (self._residence or runs_once):
            return
        hidden_state, rows = _hidden_state(model, batch)
        work = _training(model) if model.training else Work()
        layers = len(find_layers([model])) if model.training else 0
        work = work._replace(hidden_state=hidden_state, rows=rows, layers=layers)
        capacity, size = self._capacity(), self._streamable_bytes(model)
        wanted = room_to_leave(work, 0, self._config.scratch_bytes, capacity)
        if runs_once and 2 * size > capacity and self._free() < wanted and not self._why_not(model):
            self._start(model)
        self._leave_room(work)
        self._say()

    def _streamable_bytes(self, model: nn.Module) -> int:
        if self._device.type == "cpu":
            return admission.bytes_in_ram(model)
        layers = admission.layers_to_stream(model, self._capacity())
        return sum(w.nbytes for layer in layers for w in layer if w.device == self._device)

    def release_some(self) -> bool:
        """For an operation that has run out, in the middle of a step."""
        residence = self._residence
        has_freed = residence and residence.release(_RELEASED_AT_ONCE * self._capacity())
        self._say()
        return bool(has_freed)

    def make_room(self, model: nn.Module, batch: Any) -> bool:
        """When a step has run out of other ways, and is to run again. False if it gains little."""
        is_notable = self._streamable_bytes(model) > _WORTH_STREAMING * self._capacity()
        has_started = is_notable and not self._why_not(model) and self._start(model)
        has_freed = self.release_some()
        self._largest_batch = 0
        self.before_batch(model, batch, False)
        return has_freed or (has_started and self._device.type == "cpu")

    def around_step(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for layer in self._casting_layers:
            stack.enter_context(ForwardOverride(layer, _without_cached_casts))
        return stack

    def _say(self) -> None:
        homes = list(self._residence.homes) if self._residence else []
        away = [home for home in homes if not home.is_resident]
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


def _training(model: nn.Module) -> Work:
    sizes = [weight.nbytes for weight in model.parameters() if weight.requires_grad]
    return Work(trained=sum(sizes), largest_trained=max(sizes, default=0))
