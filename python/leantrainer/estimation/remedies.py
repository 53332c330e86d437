"""What would fit, when an experiment does not. Each is counted, and must leave a tenth spare."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from leantrainer.base.model_facts import has_adapters, weight_bits
from leantrainer.base.sizes import format_size, parse_size
from leantrainer.config import SMALL_SCRATCH
from leantrainer.estimation.experiment import Experiment
from leantrainer.estimation.quantized import Quantization
from leantrainer.estimation.result import RunEstimate
from leantrainer.estimation.search import largest_that_fits, usable
from leantrainer.estimation.side import Side
from leantrainer.estimation.targets import GPUS, find_target
from leantrainer.ops.host_store import DEFAULT_DISK_BYTES
from leantrainer.safeguards.bf16 import computes_in_bf16

_LENGTH_STEP = 32
_RANK = 16


def _is_in_bf16(experiment: Experiment) -> bool:
    autocast, cast = experiment.dtypes
    weights = {cast} if cast else {weight.dtype for weight in experiment.model.parameters()}
    return computes_in_bf16(autocast, weights)


def fp16_in_place_of_bf16(experiment: Experiment) -> str | None:
    """The precision to advise, if the run is in bf16 and its GPU has none."""
    if experiment.target.lacks_bf16 and _is_in_bf16(experiment):
        return (experiment.precision or "bf16").replace("bf16", "fp16")
    return None


def _least_and_whether_it_fits(experiment: Experiment) -> tuple[int, bool]:
    weights = sum(weight.nbytes for weight in experiment.model_to_train().parameters())
    if weights > usable(experiment.target.capacity):
        return weights, False  # without the dry runs, which take a while for a large model
    side = Side(experiment, experiment.lean)
    if not side.has_disk_for_paging:
        return weights, False
    peak = side.least_bytes(experiment.batch_size, experiment.seq_len, side.advisable)
    return peak, peak <= side.advisable


def _peak_if_it_fits(experiment: Experiment, **changes: Any) -> str | None:
    peak, fits = _least_and_whether_it_fits(replace(experiment, **changes))
    return format_size(peak) if fits else None


def _other_settings(experiment: Experiment, side: Side) -> Iterator[str]:
    lean = experiment.lean
    settings: dict[str, Any] = {"recover": True, "offload_state": True, "memory_limit": None}
    settings["fuse_head"] = True
    if lean.fuse_head and lean.scratch_bytes > parse_size(SMALL_SCRATCH, "scratch"):
        settings["scratch"] = SMALL_SCRATCH
    for name, value in settings.items():
        is_off = getattr(lean, name) is not value
        is_automatic = name == "offload_state" and lean.recover and side.may_page
        if (
            is_off
            and not is_automatic
            and (peak := _peak_if_it_fits(experiment, lean=replace(lean, **{name: value})))
        ):
            yield f"LeanConfig({name}={value!r}), in {peak}."


def _smaller_batches(experiment: Experiment, side: Side) -> Iterator[str]:
    rows, length, room = experiment.batch_size, experiment.seq_len, side.advisable
    if side.splitting.leanest(rows).rows > 1:
        fewer = largest_that_fits(lambda n: side.least_bytes(n, length, room), room, rows)
        if 0 < fewer < rows:
            why = side.splitting.why_whole
            yield f"batch_size={fewer}." + (
                f" The batch is not split, because {why}." if why else ""
            )
    steps = (length - 1) // _LENGTH_STEP
    if steps and side.least_bytes(rows, _LENGTH_STEP, room) <= room:
        steps = largest_that_fits(
            lambda n: side.least_bytes(rows, min(n * _LENGTH_STEP, length), room), room, steps
        )
        yield f"seq_len={steps * _LENGTH_STEP}."


def _other_precision(experiment: Experiment) -> Iterator[str]:
    precision = fp16_in_place_of_bf16(experiment)
    if precision and (peak := _peak_if_it_fits(experiment, precision=precision)):
        yield f"precision={precision!r}, in {peak}."


def _fewer_weights(experiment: Experiment) -> Iterator[str]:
    """The mildest change that fits. It names only the arguments that differ from the user's."""
    model, cast = experiment.model, experiment.dtypes[1]
    lora = {} if experiment.lora_rank or has_adapters(model) else {"lora_rank": _RANK}
    candidates: list[dict[str, Any]] = [lora] if lora else []
    own_bits = weight_bits(model)
    bits = experiment.quantization.bits if experiment.quantization else own_bits
    if bits >= 16 and (8 * cast.itemsize if cast else bits) > 16:
        narrow = "pure-fp16" if experiment.target.lacks_bf16 else "pure-bf16"
        candidates.append(lora | {"precision": narrow})
    if bits > 4 and own_bits >= 16:  # what is quantized cannot be quantized again
        candidates.append(lora | {"quantization": "4bit"})
    for changes in candidates:
        words = " with ".join(f"{name}={value!r}" for name, value in changes.items())
        if "quantization" in changes:
            changes["quantization"] = Quantization(4)
        if peak := _peak_if_it_fits(experiment, **changes):
            yield f"{words}, in {peak}."
            return


def _larger_gpu(experiment: Experiment, needed: int) -> Iterator[str]:
    targets = sorted(map(find_target, GPUS), key=lambda target: target.capacity)
    for target in targets if experiment.target.gpu_arch else ():
        if usable(target.capacity) < needed or (target.lacks_bf16 and _is_in_bf16(experiment)):
            continue
        peak, fits = _least_and_whether_it_fits(replace(experiment, target=target))
        if fits:
            yield f"device={target.name!r}, which has {format_size(target.capacity)}."
            return
        if not target.lacks_bf16:  # the newer cards all have the same attention
            needed = peak


def _more_ram(experiment: Experiment, outlook: RunEstimate) -> Iterator[str]:
    if experiment.lean.host_memory is not None:
        changed = replace(experiment, lean=replace(experiment.lean, host_memory=None))
        if Side(changed, changed.lean).outlook().fits:
            yield "LeanConfig(host_memory=None), which sends more to the disk."
    yield f"More than {format_size(outlook.ram_bytes)} of free RAM."


def remedies(experiment: Experiment, side: Side, outlook: RunEstimate) -> Iterator[str]:
    """Those that keep the experiment come first."""
    needed = side.least_bytes(experiment.batch_size, experiment.seq_len, side.room)
    has_device_room = (outlook.gpu_bytes or outlook.ram_bytes) <= side.room
    if has_device_room and outlook.ram_bytes > experiment.free_ram:
        yield from _more_ram(experiment, outlook)
        return
    if has_device_room:
        disk, default = format_size(outlook.disk_bytes), format_size(DEFAULT_DISK_BYTES)
        yield (
            f"LeanConfig(spill_dir=...) on a disk with {disk} free, since only {default} is taken "
            "by default. It would be very slow."
        )
        needed = max(needed, side.steps.weights)
    yield from _other_settings(experiment, side)
    yield from _larger_gpu(experiment, needed)
    yield from _other_precision(experiment)
    if side.steps.weights < side.advisable and side.has_disk_for_paging:
        yield from _smaller_batches(experiment, side)
    yield from _fewer_weights(experiment)
