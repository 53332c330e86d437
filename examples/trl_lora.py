"""Fine-tunes a LoRA adapter on your text through TRL's SFTTrainer, under one memory cap.

TRL alone dies under the cap. With `make_lean` it finishes under it, with the losses that TRL
reaches when the cap is lifted. The command fails if any of that is not so.
"""

import argparse
import csv
import ctypes
import math
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from demo import M_MMAP_THRESHOLD, TOLERANCE, ShowLosses, limit_memory

import leantrainer
from leantrainer.base.oom import is_out_of_memory
from leantrainer.base.sizes import parse_size

BATCH_SIZE, SEQUENCE_LENGTH = 4, 256


def read_texts(path: Path, column: str, delimiter: str = ",") -> list[str]:
    """One column of a CSV file, or all of any other file."""
    if path.suffix.lower() != ".csv":
        return [path.read_text(encoding="utf-8-sig")]
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows, texts = csv.DictReader(file, delimiter=delimiter, strict=True), []
        if column not in (rows.fieldnames or ()):
            raise ValueError(
                f"its first line must name a column {column!r}, but it has {rows.fieldnames}. "
                "See --column and --delimiter"
            )
        for row in rows:
            if None in row or row[column] is None:
                raise ValueError(f"line {rows.line_num} does not have the header's fields")
            texts.append(row[column])
    return texts


def build(trainer_class: Any, texts: list[str], options: argparse.Namespace, folder: str) -> Any:
    transformers.set_seed(0)
    trainer = trainer_class(
        transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        trl.SFTConfig(
            folder,
            max_steps=options.steps,
            learning_rate=1e-3,
            per_device_train_batch_size=BATCH_SIZE,
            max_length=SEQUENCE_LENGTH,
            packing=True,
            packing_strategy="wrapped",
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        ),
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[ShowLosses()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def fine_tune(
    is_lean: bool, cap: int | None, texts: list[str], options: argparse.Namespace
) -> list[float]:
    """The loss of each step, or none if memory ran out."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 65536)  # so that a freed tensor stops counting
    trainer_class = leantrainer.make_lean(trl.SFTTrainer) if is_lean else trl.SFTTrainer
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(trainer_class, texts, options, folder)
        if cap:
            limit_memory(cap, sum(weight.nbytes for weight in trainer.model.parameters()))
        try:
            seconds = trainer.train().metrics["train_runtime"]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            print(f"Died in step {trainer.state.global_step + 1}: {error}", flush=True)
            return []
    print(f"It took {seconds:.0f} s.", flush=True)
    if is_lean:
        print(f"\n{trainer.lean_report()}", flush=True)
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text or CSV, else Python's docs")
    parser.add_argument("--column", default="text", help="the one with the text, in a CSV file")
    parser.add_argument("--delimiter", default=",", help="between the fields of a CSV file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="one with no dropout")
    parser.add_argument("--cap", default="1GiB", help="for the weights and the run together")
    parser.add_argument("--steps", type=int, default=4, help="optimizer steps for each run")
    options = parser.parse_args()
    try:
        cap = parse_size(options.cap, "--cap")
    except ValueError as error:
        parser.error(str(error))
    try:
        given = options.file, options.column, options.delimiter
        texts = read_texts(*given) if options.file else list(topics.values())
    except (OSError, TypeError, ValueError, csv.Error) as error:
        parser.error(f"cannot read {options.file}: {error}")
    texts = [text for text in texts if text.strip()]
    if not texts or options.steps < 1:
        parser.error("--steps must be at least 1" if texts else f"{options.file} has no text")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()

    def run(title: str, is_lean: bool, cap: int | None) -> list[float]:
        """Each run has a process, and so a cap, of its own."""
        print(f"\n== {title} ==", flush=True)
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork")) as pool:
            return pool.submit(fine_tune, is_lean, cap, texts, options).result()

    print(f"{options.model}: LoRA, TRL {trl.__version__}, {BATCH_SIZE} x {SEQUENCE_LENGTH} tokens")
    if run(f"TRL alone in {options.cap}", False, cap):
        sys.exit("TRL finished under this cap, so there is nothing to show. Lower --cap.")
    if not (lean := run(f"TRL with leantrainer in {options.cap}", True, cap)):
        sys.exit("leantrainer ran out of memory too. Raise --cap.")
    if not (uncapped := run("TRL alone with no cap", False, None)):
        sys.exit("This machine is too small for TRL alone, so there is nothing to compare with.")
    pairs = list(zip(lean, uncapped, strict=True))
    print(f"\nThe losses differ by at most {max(abs(ours - trls) for ours, trls in pairs):.0e}.")
    if not all(math.isclose(*pair, rel_tol=TOLERANCE) for pair in pairs):
        sys.exit(f"That is more than {TOLERANCE:.1%}.")
    print(f"TRL alone died in {options.cap}. With leantrainer it finished, with the same losses.")


if __name__ == "__main__":
    main()
