"""Takes a model's weights from wherever they are, and puts them where they can be streamed from."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from leantrainer.base.oom import Attempt, OutOfMemoryError
from leantrainer.base.sizes import format_size
from leantrainer.base.streamed import Streamed
from leantrainer.compat import offloading
from leantrainer.compat.offloading import InSafetensors
from leantrainer.compat.pytorch import has_alias
from leantrainer.ops.pages import HostSpace
from leantrainer.schedule.layers import find_layers
from leantrainer.streaming import lost_adapters
from leantrainer.streaming.files import FileRange, ModelFiles, mapped_from
from leantrainer.streaming.residence import Home, Residence, Visit, flat_view
from leantrainer.streaming.room import Work, ring_bytes, room_to_leave
from leantrainer.streaming.tensor import StreamedTensor, make_streamed

Source = Tensor | FileRange
_LEAST_BYTES = 2**14
_MOSTLY = 0.9
_TAKEN_BACK = 1 / 8  # of a GPU that a model has filled, for the rings and the first checks
_KNOWN_CLASSES = ("Parameter", "Params4bit")  # an 8-bit layer keeps its weight's values elsewhere
_ON_DISK: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


class Gpu(NamedTuple):
    device: torch.device
    capacity: int
    free: Callable[[], int]
    scratch: int


def is_streamable(weight: Tensor) -> bool:
    is_known = type(weight).__name__ in _KNOWN_CLASSES and not isinstance(weight, Streamed)
    is_dense = weight.layout == torch.strided and weight.is_contiguous()
    is_large = weight.dim() > 1 and weight.nbytes >= _LEAST_BYTES
    return is_known and is_dense and is_large and getattr(weight, "bnb_quantized", True)


def _candidates(model: nn.Module, may_go: Callable[[Tensor], bool] = is_streamable) -> list[Tensor]:
    """Adapters stay, as does whatever else is trained if it is a small share of the model."""
    weights: list[Tensor] = list(filter(may_go, model.parameters()))
    frozen = [weight for weight in weights if not weight.requires_grad]
    return frozen if _size(frozen) > _MOSTLY * _size(weights) else weights


def layers_to_stream(
    model: nn.Module, room: int, may_go: Callable[[Tensor], bool] = is_streamable
) -> list[list[Tensor]]:
    """The weights that visit together, with those that should leave first at the end.

    The embeddings and the head stay, unless they would take half of `room`.
    """
    left = dict.fromkeys(_candidates(model, may_go), True)
    layers: list[list[Tensor]] = [
        [weight for weight in layer.module.parameters() if left.pop(weight, False)]
        for layer in find_layers([model])
    ]
    outside = [[weight] for weight in left]
    is_heavy = 2 * _size(left) > room
    return list(filter(None, outside + layers if is_heavy else layers))


def _tensors_of(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _sources(model: nn.Module, files: ModelFiles) -> dict[Tensor, Source]:
    """Those of the offloaded tensors. A weight that has none is marked as lost."""
    named = (*model.named_parameters(), *model.named_buffers())
    names, sources = {tensor: name for name, tensor in named}, dict[Tensor, Source]()
    for tensor, found in offloading.offloaded_sources(model).items():
        source = files.range_named(*found, tensor) if isinstance(found, InSafetensors) else found
        if source is None or (isinstance(source, Tensor) and source.numel() != tensor.numel()):
            lost_adapters.refuse(names[tensor])
        sources[tensor] = source
    for weight in model.parameters() if sources else ():
        if weight.is_meta and weight not in sources:
            lost_adapters.mark_as_lost(weight)
    return sources


def _fill(target: Tensor, source: Source) -> Tensor:
    if isinstance(source, FileRange):
        source.read(0, target.view(-1))
    else:
        target.view(source.shape).copy_(source)
    return target


def _give_values(tensor: Tensor, values: Tensor) -> None:
    if tensor.is_meta:
        offloading.become(tensor, values.as_subclass(type(tensor)))
    else:
        tensor.data = values


def _move_whole(tensor: Tensor, source: Source | None, device: torch.device) -> None:
    """Without a source it gets NaN, which stands until its values are drawn again."""
    if not tensor.is_meta:
        values = tensor.detach().to(device, copy=True)
    elif source is None:
        values = torch.full_like(tensor, torch.nan, device=device)
    else:
        values = _fill(torch.empty_like(tensor, device="cpu"), source).to(device)
    _give_values(tensor, values)


def take_back(model: nn.Module, capacity: int) -> None:
    """Moves weights off a GPU that is too full to begin streaming, or to draw lost adapters."""
    left = _TAKEN_BACK * capacity
    for residence in {w.home.gpu for w in model.parameters() if isinstance(w, StreamedTensor)}:
        residence.release(int(left))
    for weight in reversed(list(model.parameters())):
        if left > 0 and weight.is_cuda and type(weight) is nn.Parameter and not has_alias(weight):
            weight.data, left = weight.data.cpu(), left - weight.nbytes


def _shared_with_others(tensors: list[Tensor]) -> set[Tensor]:
    """A view that the user's code holds would no longer follow a weight that has moved."""
    real = [tensor for tensor in tensors if not tensor.is_meta]
    starts = Counter(tensor.data_ptr() for tensor in real)
    users = Counter(tensor.untyped_storage() for tensor in real)
    return {x for x in real if starts[x.data_ptr()] > 1 or has_alias(x, users[x.untyped_storage()])}


def bytes_in_ram(model: nn.Module) -> int:
    """Those that `move_to_files` would take out of it."""
    return _size(w for w in _candidates(model) if w.is_cpu and w.untyped_storage() not in _ON_DISK)


def move_to_files(model: nn.Module, disk: HostSpace) -> int:
    """For a CPU, which computes on a map of a file as on any memory. Returns the bytes moved.

    The system keeps as much of the files in RAM as fits, and reads the rest when it is used.
    """
    sources, chosen, moved = _sources(model, ModelFiles()), set(_candidates(model)), 0
    tensors = [item for item in _tensors_of(model) if item.is_meta or item.layout == torch.strided]
    shared = _shared_with_others(tensors)
    for tensor in tensors:
        source = sources.pop(tensor, None) if tensor.is_meta else tensor.detach()
        if tensor in shared or tensor.untyped_storage() in _ON_DISK:
            continue
        if source is not None and tensor in chosen:
            pages = disk.allocate(tensor.nbytes)
            _give_values(tensor, _fill(flat_view(pages, tensor.dtype).view(tensor.shape), source))
            pages.evict()
            _ON_DISK.add(storage := tensor.untyped_storage())
            vars(storage)["pages"] = pages  # which the disk's budget counts while it lives
            moved += tensor.nbytes
        elif tensor.is_meta or mapped_from(tensor):  # a limit counts all of a map that is in use
            _move_whole(tensor, source, torch.device("cpu"))
    return moved


def _check_one_layer_fits(largest: int, staying: int, room: int, device: torch.device) -> None:
    if staying + largest > room:
        raise OutOfMemoryError(
            f"Not enough memory on {device} for even one layer of the model: its largest takes "
            f"{format_size(largest)}, the weights that cannot be streamed take "
            f"{format_size(staying)}, and {format_size(max(room, 0))} is free. Use a GPU with more "
            "free memory, a smaller model, or narrower weights."
        )


def _keep_on_host(home: Home, source: Source, files: ModelFiles) -> None:
    """In RAM while that lasts, then in the model's own file, and only then in one of ours."""
    has_ram = home.nbytes <= home.space.ram_left
    if isinstance(source, FileRange):
        home.file = source
        if has_ram:
            home.copy_from_file()
        return
    if not has_ram and source.dtype == home.dtype and source.is_contiguous():
        home.file = files.range_behind(source)
    if home.file is None:
        _fill(flat_view(home.take_pages(), home.dtype), source)


def _move_quantization(weight: Tensor, device: torch.device) -> None:
    """A 4-bit weight's scales are small, and stay."""
    if (state := getattr(weight, "quant_state", None)) is not None:
        state.to(device)


def _settle(home: Home, source: Source) -> bool:
    """Makes a resident. False if the free memory turns out to be in fragments."""
    with Attempt(lambda: home.gpu.device):
        if isinstance(source, FileRange):
            home.file = source
            home.arrive()
        else:
            home.hold(source.to(home.gpu.device, home.dtype).contiguous())
        home.is_resident = True
    return home.is_resident


def _size(weights: Iterable[Tensor]) -> int:
    return sum(weight.nbytes for weight in weights)


def stream_to_gpu(model: nn.Module, gpu: Gpu, open_space: Callable[[int], HostSpace]) -> None:
    """`open_space` is told how much RAM the model will give up. An error leaves each weight whole.

    Weights on other GPUs stay as they are.
    """
    device, files, residence = gpu.device, ModelFiles(), Residence.on(gpu.device)
    sources = _sources(model, files)
    tensors = (item for item in _tensors_of(model) if not isinstance(item, Streamed))
    here = [item for item in tensors if not item.is_cuda or item.device == device]
    room = gpu.free() + _size(item for item in here if item.is_cuda)
    room += sum(home.nbytes for home in (residence.homes if residence else ()) if home.is_resident)
    usable = {item for item in here if item in sources or not item.is_meta}
    layers = [[w for w in layer if w in usable] for layer in layers_to_stream(model, room)]
    visits = [dict.fromkeys(layer, Visit(rank)) for rank, layer in enumerate(layers)]
    streamed = {weight: visit for layer in visits for weight, visit in layer.items()}
    staying = [item for item in here if item not in streamed]
    ring = ring_bytes(max((weight.nbytes for weight in streamed), default=0), gpu.capacity)
    largest = max(map(_size, layers), default=0)
    _check_one_layer_fits(largest, _size(staying), room - (0 if residence else 2 * ring), device)

    sources |= {weight: weight.data for weight in streamed if weight.is_cpu}
    in_ram = (item for item in sources.values() if isinstance(item, Tensor))
    space = open_space(_size(item for item in in_ram if not mapped_from(item)))
    residence = residence or Residence(device, ring)
    kept_free = max(room_to_leave(Work(), largest, gpu.scratch, gpu.capacity), residence.kept_free)
    residence.kept_free = kept_free
    homes = {weight: Home(residence, space, weight, visit) for weight, visit in streamed.items()}
    for weight in [weight for weight in homes if weight.is_cuda]:
        _settle(homes[weight], weight.data)
        make_streamed(weight, homes.pop(weight))
    if arriving := [item for item in staying if not item.is_cuda]:
        residence.release(kept_free + _size(arriving) - gpu.free())
    for tensor in arriving:
        _move_whole(tensor, sources.pop(tensor, None), device)
        _move_quantization(tensor, device)
    for weight in homes:
        _move_quantization(weight, device)
    spare = gpu.free() - kept_free
    for weight, home in homes.items():
        source, spare = sources.pop(weight), spare - weight.nbytes
        if spare >= 0 and not _settle(home, source):
            spare = -1
            residence.release(kept_free)
        if home.on_device is None:
            _keep_on_host(home, source, files)
        make_streamed(weight, home)
