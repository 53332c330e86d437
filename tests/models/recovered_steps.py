"""A tiny model's training step when it is split, packed and recomputed, against stock's."""

import copy
from unittest import mock

import torch
import torch.nn.functional as F
import transformers

import leantrainer
from comparison import DIFFERS, FUSED, UNFUSED, Outcome, Step, difference, step_arguments
from leantrainer.base.batches import micro_batches
from leantrainer.engine import _Run
from leantrainer.recovery.training import TrainingRunner
from scarcity import PATCHES, fail, no_room, pack_any_size

_PADDING = 12


class _OwnLoss(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs)


def _without_noise(model):
    """It stays in training mode."""
    for part in model.modules():
        for holder in (vars(part), vars(getattr(part, "config", part))):
            for name, value in holder.items():
                is_noise = name == "p" or any(word in name for word in ("drop", "jitter", "noise"))
                if is_noise and isinstance(value, float):
                    holder[name] = 0.0
    return model


def _step(model, batch, is_lean, cls=transformers.Trainer):
    model = copy.deepcopy(model)
    trainer = (leantrainer.make_lean(cls) if is_lean else cls)(model, step_arguments())
    if is_lean:
        trainer._lean_engine._run = _Run(trainer, trainer._lean_engine)
    trainer.current_gradient_accumulation_steps = 1
    transformers.set_seed(1)
    count = trainer._get_num_items_in_batch([batch], torch.device("cpu"))
    loss = trainer.training_step(model, copy.deepcopy(batch), count)
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return Step(loss, gradients), trainer.lean_report() if is_lean else None


def _padded(model, batch, side):
    """Each row is padded, and the last one more than the others."""
    pad_id = getattr(model.config.get_text_config(), "pad_token_id", None) or 0
    fills = {"input_ids": pad_id, "attention_mask": 0}
    if batch["labels"].dim() == 2 and not model.config.is_encoder_decoder:
        fills["labels"] = -100
    gap = (0, _PADDING) if side == "right" else (_PADDING, 0)
    padded = {k: F.pad(batch[k], gap, value=v) for k, v in fills.items() if k in batch}
    for key, value in padded.items():
        value[-1, slice(3, None) if side == "right" else slice(-3)] = fills[key]
    if {"input_ids", "attention_mask"} <= padded.keys():  # a classifier looks for the last real id
        padded["input_ids"].masked_fill_(padded["attention_mask"] == 0, pad_id)
    if model.config.is_encoder_decoder and batch["labels"].dim() == 2:
        padded["labels"] = F.pad(batch["labels"], (0, _PADDING), value=-100)
    return batch | padded


def _with_one_prompt(batch):
    """All rows begin alike, and that half of them has no labels."""
    half = batch["input_ids"].shape[1] // 2
    batch = copy.deepcopy(batch)
    batch["input_ids"][:, :half] = batch["input_ids"][0, :half]
    if batch["labels"].shape == batch["input_ids"].shape:
        batch["labels"][:, :half] = -100
    return batch


def _in_the_layers():
    no_room(None)


def _at_the_loss():
    calls, applied = iter(range(99)), TrainingRunner._applied

    def fragile(*args):
        return applied(*args) if next(calls) else fail()

    PATCHES.enter_context(mock.patch.object(TrainingRunner, "_applied", fragile))


def _squeezed_step(model, batch, squeeze, cls):
    with PATCHES:
        squeeze()
        return _step(model, batch, True, cls)


def judge_recovery(model, batch, _):
    """ "Fused" means that the layers were split, and skipped the padding on either side."""
    quiet = _without_noise(copy.deepcopy(model)).train()
    cases = {
        "recomputed": (model.train(), next(micro_batches(batch, 1)), _in_the_layers, _OwnLoss),
        "split at the loss": (quiet, batch, _at_the_loss, transformers.Trainer),
        "split in the layers": (quiet, batch, _in_the_layers, _OwnLoss),
    }
    for side in ("right", "left"):
        padded = _padded(model, batch, side)
        cases[f"packed on the {side}"] = quiet, padded, pack_any_size, transformers.Trainer
    cases["with one prompt"] = quiet, _with_one_prompt(batch), pack_any_size, transformers.Trainer
    missed = []
    for name, (subject, inputs, squeeze, cls) in cases.items():
        try:
            stock, _ = _step(subject, inputs, False)
        except Exception:  # too long or too short for stock itself
            missed.append(f"not {name}")
            continue
        found, report = _squeezed_step(subject, inputs, squeeze, cls)
        if stock.loss.isfinite().all() and (detail := difference(stock, found)):
            # It is rounding if stock misses float64 as well, and we agree in float64.
            wide = copy.deepcopy(subject).double()
            exact, _ = _step(wide, inputs, False)
            ours, _ = _squeezed_step(wide, inputs, squeeze, cls)
            if difference(exact, ours) or not difference(exact, stock):
                return Outcome(DIFFERS, f"{name}: {detail}")
        is_split = any(item.schedule.layer_rows for item in report.recoveries)
        if (name == "split in the layers" and not is_split) or (
            "packed" in name and not report.skipped["padding"]
        ):
            missed.append(f"not {name}")
        elif "packed" in name and any("attention" in item.part for item in report.fallbacks):
            missed.append(f"attention not {name}")
    return Outcome(UNFUSED, ", ".join(missed)) if missed else Outcome(FUSED)
