"""How much memory a run needs, on stock's Trainer and on ours."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from leantrainer.base.host import available_memory
from leantrainer.base.progress import waiting
from leantrainer.base.sizes import format_size
from leantrainer.compat.features import Feature, unsupported_reason
from leantrainer.config import LeanConfig, config_or_default
from leantrainer.estimation.experiment import PRECISIONS, Experiment
from leantrainer.estimation.optimizers import optimizer_named
from leantrainer.estimation.quantized import Quantization, is_quantized
from leantrainer.estimation.remedies import fp16_in_place_of_bf16, remedies
from leantrainer.estimation.result import Estimate, RunEstimate
from leantrainer.estimation.side import Side
from leantrainer.estimation.targets import COLAB_RAM, Target, find_target, machine_size
from leantrainer.estimation.tasks import model_and_task, without_adapters
from leantrainer.ops.accumulator import RING_BYTES
from leantrainer.safeguards.bf16 import fp16_advice

_NOTABLE_SHARE = 0.01  # of the weights


def _count(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def _quantization_to_add(model: nn.Module, asked: Any, has_lora: bool) -> Quantization | None:
    saved = getattr(getattr(model, "config", None), "quantization_config", None)
    if asked is not None and (saved or is_quantized(model)):
        raise ValueError("the model is quantized already: leave quantization out")
    wanted = saved if asked is None else asked
    quantization = None if wanted is None or is_quantized(model) else Quantization.named(wanted)
    if (quantization or is_quantized(model)) and not has_lora:
        raise ValueError("quantized weights cannot be trained: give lora_rank too, such as 16")
    return quantization


def _about_the_weights(experiment: Experiment) -> Iterator[str]:
    model = experiment.model
    saved = getattr(getattr(model, "config", None), "dtype", None)
    is_unloaded = all(weight.is_meta for weight in model.parameters())
    if is_unloaded and experiment.dtypes[1] is None and _own_precision(model) == "fp32":
        for name, (_, dtype) in PRECISIONS.items():
            if name.startswith("pure") and dtype == saved:
                yield (
                    f"The weights are counted in fp32, but saved in {name[5:]}, which is how "
                    f"transformers 5 loads them by default. For that, give precision={name!r}."
                )
    has_experts = any(w.dim() == 3 and "experts" in name for name, w in model.named_parameters())
    if experiment.lora_rank and has_experts:
        yield (
            "The experts are not linear layers, so they are counted without adapters or "
            "quantization. PEFT may adapt them and need more: pass the PEFT model to count that."
        )


def _notes(experiment: Experiment, lean: Side) -> Iterator[str]:
    dry_run = lean.steps.dry_run
    if fp16 := fp16_in_place_of_bf16(experiment):
        yield f"{fp16_advice(experiment.dtypes[0])} To count that, give precision={fp16!r}."
    yield from _about_the_weights(experiment)
    if dry_run.had_hub_kernels:
        yield "The model's Hub kernels are counted as the PyTorch layers that they replace."
    if medium := lean.batches.missing_medium:
        yield f"Only text is counted, because the shape of this model's {medium} is not known."
    trainable = sum(weight.nbytes for weight in dry_run.model.parameters() if weight.requires_grad)
    unused = trainable - sum(weight.nbytes for weight in dry_run.learners)
    if unused > _NOTABLE_SHARE * trainable:
        yield (
            f"This batch does not reach {format_size(unused)} of the trainable weights. "
            "Data that does needs their gradients, state and activations too."
        )
    for fallback in dry_run.report.fallbacks:
        yield f"{fallback.part} runs the stock way: {fallback.reason}."
    if lean.prediction_bytes > RING_BYTES:
        size = format_size(lean.prediction_bytes)
        yield f"leantrainer streams {size} of predictions to host memory, and then to disk."


def _about_the_edge(
    trainer: str, experiment: Experiment, side: Side, outlook: RunEstimate
) -> Iterator[str]:
    """A plan that fills the device is safe, so long as there is a leaner one to turn to."""
    needed, room = outlook.recovery_bytes or outlook.usage.peak, side.advisable
    if not outlook.fits or needed <= room or outlook.streamed:  # more weights could leave
        return
    if side.splitting.recovers:
        needed = side.least_bytes(experiment.batch_size, experiment.seq_len, room)
    if needed > room:
        yield f"{trainer} fits with less than a tenth of the memory spare, so it may still run out."


def estimate(
    model_or_config_or_name: Any,
    batch_size: int = 16,
    seq_len: int = 512,
    device: int | str | torch.device = "t4",
    *,
    task: str | None = None,
    precision: str | None = None,
    optimizer: str = "adamw",
    eval_rows: int = 0,
    lean: LeanConfig | None = None,
    lora_rank: int | None = None,
    quantization: Any = None,
    checkpointing: bool = False,
    accumulation: int = 1,
    host_memory: int | str | None = None,
) -> Estimate:
    """The GPU memory, RAM and disk that a run needs, counted with no weights and no GPU.

    device: a GPU's name, a GPU's size, "cuda" for the GPU at hand, or "cpu".
    task: by default that of the model's class, or of the class that the config names.
    precision: "fp16" and "bf16" are Trainer's mixed precision. "fp32", "pure-fp16" and "pure-bf16"
        cast the weights. By default a model keeps its dtype, and a config or a name is fp32.
    optimizer: a value of Trainer's `optim`, or "adamw" for its default.
    eval_rows: how many rows' predictions are kept, for `compute_metrics` or `predict`.
    lora_rank: trains LoRA adapters of this rank on every linear layer but the head.
    quantization: "4bit", "8bit" or a BitsAndBytesConfig, for the frozen weights under LoRA.
    checkpointing, accumulation: Trainer's `gradient_checkpointing` and accumulation steps.
    host_memory: the machine's free RAM. By default this machine's for "cuda" and "cpu", and
        otherwise a free Colab's.
    """
    if precision not in (None, *PRECISIONS):
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if not isinstance(checkpointing, bool):
        raise TypeError(f"checkpointing must be True or False, not {checkpointing!r}")
    if cause := unsupported_reason(Feature.COUNTING):
        raise ValueError(f"memory cannot be counted: {cause}")
    target, free_ram = _machine(device, host_memory)
    optimizer_named(optimizer, on_gpu=False)  # a bad name fails here, before any download
    model, task = model_and_task(model_or_config_or_name, task)
    has_adapters = bool(getattr(model, "peft_config", None))
    if has_adapters and lora_rank is not None:
        raise ValueError("the model has adapters already: leave lora_rank out")
    experiment = Experiment(
        model=model,
        task=task,
        batch_size=_count(batch_size, "batch_size", 1),
        seq_len=_count(seq_len, "seq_len", 1),
        target=target,
        precision=precision,
        optimizer=getattr(optimizer, "value", optimizer),
        eval_rows=_count(eval_rows, "eval_rows", 0),
        lean=config_or_default(lean),
        lora_rank=None if lora_rank is None else _count(lora_rank, "lora_rank", 1),
        quantization=_quantization_to_add(model, quantization, has_adapters or bool(lora_rank)),
        checkpointing=checkpointing,
        accumulation=_count(accumulation, "accumulation", 1),
        free_ram=free_ram,
    )
    try:
        with waiting("Counting memory"):
            return _estimate(experiment)
    except Exception as error:  # whatever the model's own code raises
        limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
        hint = f" (it has {limit} positions)" if limit and seq_len > limit - 2 else ""
        raise ValueError(
            f"{type(model).__name__} could not take a step on {batch_size} x {seq_len} tokens"
            f"{hint}: {error}"
        ) from error


def _machine(device: Any, host_memory: int | str | None) -> tuple[Target, int]:
    target = find_target(device)
    if host_memory is None:
        return target, available_memory() if target.is_here else COLAB_RAM
    ram = machine_size(host_memory, "host_memory")
    return target if target.gpu_arch else target._replace(capacity=ram), ram


def _estimate(experiment: Experiment) -> Estimate:
    stock = Side(experiment, None)
    experiment = replace(experiment, repeats_layers=stock.steps.dry_run.repeats_layers)
    lean = Side(experiment, experiment.lean)
    stock_outlook, outlook = stock.outlook(), lean.outlook()
    notes = (
        *_notes(experiment, lean),
        *_about_the_edge("Stock", experiment, stock, stock_outlook),
        *_about_the_edge("leantrainer", experiment, lean, outlook),
    )
    layers = experiment.quantization or is_quantized(experiment.model)
    return Estimate(
        model=type(without_adapters(experiment.model)).__name__,
        task=experiment.task,
        batch_size=experiment.batch_size,
        seq_len=experiment.seq_len,
        row=lean.batches.row,
        precision=experiment.precision or _own_precision(experiment.model),
        optimizer=experiment.optimizer,
        eval_rows=experiment.eval_rows,
        lora_rank=experiment.lora_rank,
        quantization=f"{layers.bits}bit" if layers else None,
        checkpointing=experiment.checkpointing,
        accumulation=experiment.accumulation,
        device=experiment.target.name,
        capacity_bytes=experiment.target.capacity,
        host_bytes=experiment.free_ram,
        stock=stock_outlook,
        lean=outlook,
        notes=notes,
        remedies=() if outlook.fits else tuple(remedies(experiment, lean, outlook)),
    )


def _own_precision(model: nn.Module) -> str:
    dtypes = {weight.dtype for weight in model.parameters()}
    narrow = (name for name in ("pure-fp16", "pure-bf16") if PRECISIONS[name][1] in dtypes)
    return next(narrow, "fp32")
