"""Each library's way to train a run."""

import contextlib
import functools
import gc
import importlib
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.harness.passes import STOCK
from benchmarks.harness.turns import Clock
from benchmarks.training import ticking
from benchmarks.training.architectures import tokenizer_of, vocabulary_divisor
from benchmarks.training.runs import IGNORED, WARM_UP_STEPS, Row, Run

TRL, LIGER, UNSLOTH = "TRL", "Liger", "Unsloth"
FUSED_LOSS = "Stock, with our loss"  # stands in for TRL where its Triton kernels cannot run
LORA_TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def next_token_loss(model: Any, inputs: Row, labels: torch.Tensor, count: Any) -> torch.Tensor:
    logits = model(**inputs).logits[:, :-1].flatten(0, 1).float()
    return F.cross_entropy(logits, labels.flatten(), reduction="sum") / count


def fused_loss(model: Any, inputs: Row, labels: torch.Tensor, count: Any) -> torch.Tensor:
    from leantrainer import linear_cross_entropy

    with torch.autocast("cuda", enabled=labels.is_cuda):
        hidden = model.get_decoder()(**inputs).last_hidden_state[:, :-1]
        return linear_cross_entropy(hidden, model.lm_head.weight, labels, reduction="sum") / count


def preference_loss(model: Any, inputs: Row, labels: torch.Tensor, _: Any) -> torch.Tensor:
    """DPO, whose reference is the model without its adapter."""

    def scores() -> torch.Tensor:
        logs = model(**inputs).logits[:, :-1].float().log_softmax(-1)
        picked = logs.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        return (picked * (labels != IGNORED)).sum(1)

    with torch.no_grad(), model.disable_adapter():
        reference = scores()
    chosen, rejected = (scores() - reference).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def with_own_loss(base: Any, loss: Any) -> Any:
    class OwnLoss(base):
        def compute_loss(self, model: Any, inputs: Row, num_items_in_batch: Any = None) -> Any:
            given = {name: inputs[name] for name in ("input_ids", "attention_mask")}
            return loss(model, given, inputs["labels"][:, 1:], num_items_in_batch)

    return OwnLoss


@functools.cache  # so that a process divides once
def _scale_trls_tiles(divisor: int) -> None:
    """Like our scratch, they shrink with the vocabulary. TRL has no setting for that."""
    utilities = importlib.import_module("trl.trainer.utils")
    if hasattr(utilities, "_CHUNKED_LOGPROB_CHUNK_SIZE"):
        vars(utilities)["_CHUNKED_LOGPROB_CHUNK_SIZE"] //= divisor


def _as_texts(row: Row) -> dict[str, str]:
    """TRL adds the end of each answer."""
    prompt, tokens = row["labels"].count(IGNORED), row["input_ids"]
    parts = {
        "prompt": tokens[:prompt],
        "chosen": tokens[prompt:-1],
        "rejected": row["rejected"][:-1],
    }
    return {name: "".join(f"w{token} " for token in part) for name, part in parts.items()}


@dataclass(frozen=True)
class Training:
    """A job: a run, a library, and what is changed in the script to make it fit or go faster."""

    run: Run
    library: str = STOCK
    is_lean: bool = False
    accumulation: int = 1  # divides the batch, so that a step keeps its rows
    checkpoints: bool = False
    groups_by_length: bool = False
    pads_to_longest: bool = False  # whatever length the script pads to

    def describe(self) -> str:
        remedies = {
            f"batches of {self.run.batch // self.accumulation}": self.accumulation > 1,
            "checkpointing": self.checkpoints > self.run.checkpoints,
            "no checkpointing": self.checkpoints < self.run.checkpoints,
            "length grouping": self.groups_by_length,
        }
        return ", ".join(name for name, is_used in remedies.items() if is_used) or "as written"

    def __call__(self, clock: Clock) -> None:
        if self.library == UNSLOTH:
            importlib.import_module("unsloth")  # it must come before transformers
        run = self.run
        if run.cap and clock.place.type == "cpu":  # late imports take memory, but not of the cap
            small = replace(run, architecture=replace(run.architecture, layers=1), lengths=(16,))
            once = replace(self, run=replace(small, batch=1), accumulation=1)
            with contextlib.redirect_stdout(None):
                once.trainer(clock, max_steps=1).train()
            gc.collect()
        compared = WARM_UP_STEPS if self.groups_by_length else ticking.COMPARED_STEPS
        ticking.train(self.trainer(clock), clock, run.cap, compared)

    def _model(self, clock: Clock) -> Any:
        import peft
        import transformers

        transformers.logging.disable_progress_bar()
        run, place = self.run, clock.place
        config = run.architecture.config(max(run.padded_length, *run.lengths))
        dtype = torch.float16 if run.lora_rank and place.type == "cuda" else torch.float32
        kind = "SequenceClassification" if run.task == "classify" else "CausalLM"
        auto = getattr(transformers, f"AutoModelFor{kind}")
        torch.manual_seed(0)
        with place:
            model = auto.from_config(config, dtype=dtype)
        if run.in_4_bits or self.library == UNSLOTH:  # both change a model as they load it
            model.save_pretrained(clock.folder)
            del model
        if self.library == UNSLOTH:
            return self._unsloth_model(clock.folder, config.max_position_embeddings)
        if run.in_4_bits:
            four_bits = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
            model = auto.from_pretrained(clock.folder, quantization_config=four_bits)
        if not run.lora_rank:
            return model
        rank: dict[str, Any] = {"r": run.lora_rank, "lora_alpha": run.lora_rank}
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=LORA_TARGETS, **rank)
        return peft.get_peft_model(model, lora)

    def _unsloth_model(self, folder: str, length: int) -> Any:
        from unsloth import FastLanguageModel

        rank = self.run.lora_rank
        tokenizer_of(3).save_pretrained(folder)
        checkpoints = {"use_gradient_checkpointing": self.checkpoints and "unsloth"}
        model, _ = FastLanguageModel.from_pretrained(
            folder,
            max_seq_length=length,
            dtype=torch.float16,
            load_in_4bit=self.run.in_4_bits,
            full_finetuning=not rank,
            **checkpoints,
        )
        adapt = FastLanguageModel.get_peft_model
        return adapt(model, rank, LORA_TARGETS, lora_alpha=rank, **checkpoints) if rank else model

    def _parts(self, rows: list[Row], arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The trainer's class, and its arguments but for the model."""
        import transformers

        cls = transformers.Trainer
        run = replace(self.run, padded_length=0) if self.pads_to_longest else self.run
        if self.library != TRL:
            if self.library == FUSED_LOSS:
                cls = with_own_loss(cls, fused_loss)
            elif run.has_own_loss:
                loss = preference_loss if run.task == "pairs" else next_token_loss
                cls = with_own_loss(cls, loss)
            args = transformers.TrainingArguments(**arguments, remove_unused_columns=False)
            return cls, {"args": args, "data_collator": run.collate, "train_dataset": rows}
        import datasets
        import trl

        datasets.disable_progress_bars()
        _scale_trls_tiles(vocabulary_divisor(run.divisor))
        # Or "w25" would be cut after the special "w2".
        tokenizer = tokenizer_of(run.architecture.vocabulary, split_special_tokens=True)
        parts = {"processing_class": tokenizer}
        if run.task == "pairs":
            cls, rows = trl.DPOTrainer, list(map(_as_texts, rows))
            parts["args"] = trl.DPOConfig(**arguments, max_length=None)
        else:
            cls, as_given = trl.SFTTrainer, {"skip_prepare_dataset": True}
            parts["args"] = trl.SFTConfig(**arguments, max_length=None, dataset_kwargs=as_given)
            parts["data_collator"] = run.collate
        return cls, parts | {"train_dataset": datasets.Dataset.from_list(rows)}

    def trainer(self, clock: Clock, **changes: Any) -> Any:
        run = self.run
        arguments = ticking.quiet_arguments(clock) | {
            "per_device_train_batch_size": run.batch // self.accumulation,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_checkpointing": self.checkpoints,
            "train_sampling_strategy": "sequential",
            "learning_rate": 5e-5,
            "fp16": run.fp16 and clock.place.type == "cuda",
            "use_liger_kernel": self.library == LIGER,
        }
        cls, parts = self._parts(run.rows(clock.steps, self.groups_by_length), arguments | changes)
        if self.is_lean:
            import leantrainer

            # It holds rows of logits, so it shrinks with the vocabulary.
            scratch = leantrainer.LeanConfig().scratch_bytes // vocabulary_divisor(run.divisor)
            cls, parts["lean"] = leantrainer.make_lean(cls), leantrainer.LeanConfig(scratch=scratch)
        trainer = cls(model=self._model(clock), **parts)
        if run.task != "language":  # accumulation would otherwise sum the batches' means
            trainer.model_accepts_loss_kwargs = False
        return trainer
