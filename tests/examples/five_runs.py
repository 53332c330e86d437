"""Five runs that users lost to memory, on stock's Trainer and on ours.

On a GPU they have their real sizes and 14.5 GiB, as on a T4. On a CPU they are scaled down and get
128 MiB beyond what the process holds once the model is built. Weights and tokens are random.
Without a GPU, the real sizes run under `tests/cuda_sim/run.py --gpus 1 --no-values`.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import leantrainer
from process_memory import EXACT_MALLOC, memory_cap

GPU_BYTES = int(14.5 * 2**30)
HOST_HEADROOM = 128 * 2**20
VOCABULARY = 1000  # the part of it that the random rows use
HAS_VALUES = os.environ.get("VIRTUAL_GPU_VALUES") != "0"


@dataclass
class Run:
    model: nn.Module
    rows: list[dict[str, Any]]
    arguments: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    predicts: bool = False


def random_rows(
    count: int, length: int, used: int | None = None, labels: int = 2
) -> list[dict[str, Any]]:
    mask = (torch.arange(length, device="cpu") < (used or length)).long()
    return [
        {
            "input_ids": torch.randint(1, VOCABULARY, (length,), device="cpu") * mask,
            "attention_mask": mask,
            "labels": index % labels,
        }
        for index in range(count)
    ]


def bert_config(full: bool, large: bool = False, **options: Any) -> Any:
    sizes = (1024, 24, 16) if large else (768, 12, 12)
    hidden, layers, heads = sizes if full else (64, 2, 2)
    return transformers.BertConfig(
        hidden_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=4 * hidden,
        **options,
    )


def long_post(full: bool) -> Run:
    sizes = (151936, 896, 4864, 24, 14) if full else (VOCABULARY, 32, 1024, 16, 4)
    names = (
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
    )
    config = transformers.Qwen2Config(**dict(zip(names, sizes, strict=True)), num_key_value_heads=2)
    model = transformers.Qwen2ForSequenceClassification(config).half()
    return Run(model, random_rows(3, 16384 if full else 1280), {"per_device_train_batch_size": 1})


def busy_card(full: bool) -> Run:
    model = transformers.BertForSequenceClassification(bert_config(full, num_labels=6))
    rows = [{"text": "never tokenized", "label": index % 6} for index in range(24)]
    return Run(model, rows, {"fp16": full}, {"compute_metrics": {"accuracy": 0.0}})


def padded_bert_large(full: bool) -> Run:
    model = transformers.BertForSequenceClassification(bert_config(full, large=True))
    return Run(model, random_rows(48, 512, used=40), {"per_device_train_batch_size": 16})


class WithAttentions(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.bert = transformers.BertModel(config)
        self.classifier = nn.Linear(config.hidden_size, 6)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> dict[str, Any]:
        body = self.bert(input_ids, attention_mask, output_attentions=True)
        logits = self.classifier(body.pooler_output)
        loss = nn.BCEWithLogitsLoss()(logits, nn.functional.one_hot(labels, 6).float())
        return {"loss": loss, "logits": logits, "attentions": body.attentions}


def attention_outputs(full: bool) -> Run:
    model = WithAttentions(bert_config(full, attn_implementation="eager"))
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    return Run(model, random_rows(200, 512 if full else 256, labels=6), sizes, predicts=True)


def oversized_batch(full: bool) -> Run:
    small = {"dim": 64, "hidden_dim": 256, "n_layers": 2, "n_heads": 2}
    config = transformers.DistilBertConfig(**({} if full else small), attn_implementation="eager")
    model = transformers.DistilBertForSequenceClassification(config)
    return Run(model, random_rows(144, 512 if full else 256), {"per_device_train_batch_size": 48})


RUNS: dict[str, Callable[[bool], Run]] = {
    run.__name__: run
    for run in (long_post, busy_card, padded_bert_large, attention_outputs, oversized_batch)
}


def build(name: str) -> Run:
    """A GPU fills a large model with random weights much sooner than the host does."""
    on_gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        return RUNS[name](on_gpu)


def scarce_memory() -> AbstractContextManager[object]:
    if not torch.cuda.is_available():
        return memory_cap(HOST_HEADROOM)
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min(GPU_BYTES / total, 1.0))
    return nullcontext()


def train_and_predict(
    trainer_class: Any, run: Run, cap: Callable[[], AbstractContextManager[object]]
) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        quiet = {
            "report_to": [],
            "disable_tqdm": True,
            "save_strategy": "no",
            "dataloader_pin_memory": False,
        }
        args = transformers.TrainingArguments(folder, max_steps=3, **quiet, **run.arguments)
        trainer = trainer_class(run.model, args, train_dataset=run.rows, **run.options)
        trainer.remove_callback(transformers.PrinterCallback)
        with cap():
            trainer.train()
            if run.predicts:
                trainer.predict(run.rows)
    return trainer


def outcome(name: str, lean: bool) -> str:
    on_gpu = torch.cuda.is_available()
    trainer_class = leantrainer.Trainer if lean else transformers.Trainer
    # Threads and lazy imports take memory once, and should do so before the cap.
    warm_up = transformers.BertForSequenceClassification(bert_config(False))
    train_and_predict(
        trainer_class, Run(warm_up, random_rows(8, 64), {}, predicts=True), nullcontext
    )
    run = build(name)
    start = time.perf_counter()
    try:
        trainer = train_and_predict(trainer_class, run, scarce_memory)
    except (RuntimeError, MemoryError, ValueError, TypeError) as error:
        return f"stopped: {type(error).__name__}: {str(error)[: None if lean else 160]}"
    seconds = time.perf_counter() - start
    result = f"finished in {seconds:.1f} s"
    if HAS_VALUES:
        finite = all(weight.isfinite().all() for weight in run.model.parameters())
        result += f" with {'finite' if finite else 'NaN'} weights"
    if on_gpu:
        result += f", peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
    return f"{result}\n{trainer.lean_report()}" if lean else result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RUNS)
    only = parser.parse_args().only
    os.environ.update(EXACT_MALLOC)  # so that the cap sees live memory only
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    for name in [only] if only else RUNS:
        for lean in (False, True):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                result = pool.submit(outcome, name, lean).result()
            print(f"{name}, {'leantrainer' if lean else 'stock'}: {result}\n", flush=True)


if __name__ == "__main__":
    main()
