"""estimate() beside the real peaks of two training steps, on a GPU where there is one."""

import argparse
import functools
import importlib.util
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import peft
import torch
import transformers

import leantrainer
import small_configs
from benchmarks.harness.tables import mib, publish
from leantrainer.estimation.made_up_batches import MadeUpBatches
from process_memory import EXACT_MALLOC, peak_growth


class Case(NamedTuple):
    model_class: str
    small: Any
    full: Any = None  # None if the case has one size
    options: dict[str, Any] | None = None  # of `estimate`


def _llama_with(**options: Any) -> Case:
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6}
    return Case("LlamaForCausalLM", small_configs.llama(**sizes), options=options)


CASES = {
    "encoder": Case(
        "DistilBertForSequenceClassification",
        transformers.DistilBertConfig(dim=128, hidden_dim=512, n_layers=3, n_heads=4),
        transformers.DistilBertConfig(),
    ),
    "decoder": Case(
        "GPT2LMHeadModel",
        transformers.GPT2Config(
            n_embd=64, n_layer=2, n_head=4, vocab_size=24000, eos_token_id=0, bos_token_id=0
        ),
        transformers.GPT2Config(n_layer=6),
    ),
    "seq2seq": Case(
        "T5ForConditionalGeneration",
        transformers.T5Config(
            d_model=64, d_ff=256, d_kv=16, num_heads=4, num_layers=2, decoder_start_token_id=0
        ),
        transformers.T5Config(decoder_start_token_id=0),
    ),
    "whisper": Case("WhisperForConditionalGeneration", small_configs.whisper()),
    "ctc": Case("Wav2Vec2ForCTC", small_configs.ctc(layerdrop=0.0)),
    "llava": Case("LlavaForConditionalGeneration", small_configs.llava()),
    "lora": _llama_with(lora_rank=16),
    "checkpointing": _llama_with(checkpointing=True),
    "accumulation": _llama_with(accumulation=2),
    "paging": _llama_with(lean=leantrainer.LeanConfig(offload_state=True)),
    "4bit": _llama_with(lora_rank=16, quantization="4bit"),
    "8bit": _llama_with(lora_rank=16, quantization="8bit"),
}
ROWS, LENGTH = 8, 256


def _model(case: Case, config: Any, folder: str) -> Any:
    model_class, options = getattr(transformers, case.model_class), case.options or {}
    if bits := options.get("quantization"):
        quantization = transformers.BitsAndBytesConfig(**{f"load_in_{bits}": True})
        model = model_class.from_pretrained(folder, quantization_config=quantization)
        for weight in model.parameters():  # or they would keep the whole file mapped
            weight.data = weight.data.clone() if weight.is_floating_point() else weight.data
    else:
        model = model_class(config)
    if rank := options.get("lora_rank"):
        lora = peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    return model


def _rows(model: Any, task: str, length: int, count: int) -> list[dict[str, torch.Tensor]]:
    row = MadeUpBatches(model, task, length)(1, length)
    return [
        {name: torch.randn(x.shape[1:]) if x.is_meta else x[0] for name, x in row.items()}
    ] * count


def _run(
    trainer_class: Any, case: Case, config: Any, folder: str, data: list[Any], eval_rows: int
) -> None:
    options = case.options or {}
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=min(ROWS, len(data)),
        per_device_eval_batch_size=ROWS,
        gradient_checkpointing=options.get("checkpointing", False),
        gradient_accumulation_steps=options.get("accumulation", 1),
        max_steps=2,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    extra = {"lean": options.get("lean")} if trainer_class is leantrainer.Trainer else {}
    trainer = trainer_class(_model(case, config, folder), args, train_dataset=data, **extra)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    if eval_rows:
        trainer.predict(data[:eval_rows])


def counted_and_real(name: str, is_small: bool, eval_rows: int = 0) -> list[tuple[int, int]]:
    """For stock, then for ours. The process must have EXACT_MALLOC in its environment."""
    case = CASES[name]
    config, options = case.small if is_small else case.full or case.small, case.options or {}
    config.architectures = [case.model_class]
    place = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    counted = leantrainer.estimate(config, ROWS, LENGTH, place, eval_rows=eval_rows, **options)
    plain, peaks = getattr(transformers, case.model_class)(config), []
    with tempfile.TemporaryDirectory() as folder:
        if "quantization" in options:  # it happens in loading
            plain.save_pretrained(folder)
        for trainer_class in (transformers.Trainer, leantrainer.Trainer):
            run = functools.partial(_run, trainer_class, case, config, folder)
            run(
                _rows(plain, counted.task, 16, 2), eval_rows
            )  # imports and threads take memory once
            data = _rows(plain, counted.task, LENGTH, max(2 * ROWS, eval_rows))
            peaks.append(peak_growth(functools.partial(run, data, eval_rows), place))
    return list(zip((counted.stock_bytes, counted.lean_bytes), peaks, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--small", action="store_true", help="narrow models, as in the tests")
    parser.add_argument("--eval-rows", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}")
    os.environ.update(EXACT_MALLOC)
    table = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for name in options.cases or CASES:
            if name.endswith("bit") and not importlib.util.find_spec("bitsandbytes"):
                print(f"{name} is left out: bitsandbytes is not installed")
                continue
            pairs = pool.submit(counted_and_real, name, options.small, options.eval_rows).result()
            row = {"Case": name}
            for side, (counted, real) in zip(("Stock", "leantrainer"), pairs, strict=True):
                row |= {f"{side}: counted": mib(counted), f"{side}: real": mib(real)}
            table.append(row)
    publish("estimate", table)


if __name__ == "__main__":
    main()
