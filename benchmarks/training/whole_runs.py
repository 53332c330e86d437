"""Whole runs beside stock, as written and tuned, and beside TRL, Liger and Unsloth."""

import importlib.util
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.evaluation.predictions import attentions_case
from benchmarks.harness import tables
from benchmarks.harness.machine import BUILD, ROOT
from benchmarks.harness.passes import EDITED, OURS, STOCK, TUNED, Case, Entry, Measurement
from benchmarks.harness.report import fastest_peer, is_loss, speed_over
from benchmarks.training import architectures as models
from benchmarks.training.architectures import Architecture
from benchmarks.training.labelled_text import read_emotions, read_intents
from benchmarks.training.picture import picture
from benchmarks.training.runs import Run, log_normal
from benchmarks.training.trainers import LIGER, TRL, UNSLOTH, Training

DIVISORS = {"cpu": 8, "cuda": 1}
TOKENIZER = "google-bert/bert-base-uncased"
_PACKAGES = {TRL: "trl", LIGER: "liger_kernel", UNSLOTH: "unsloth"}
HEADLINES = ("attentions", "lora-chat", "pairs", "full", "long-post", "banking77", "real-width")
_ONLY_OURS = "only leantrainer finishes"

_CHATS = Run("LoRA on chats", models.LLAMA_1B, "language", 8, log_normal(32, 384, 0.6, 2048))
_CHATS = replace(_CHATS, prompt_share=0.4, lora_rank=16)
_TEXTS = Run("Uneven lengths", models.BERT, "classify", 32, log_normal(128, 36, 0.9, 384), 8)
_TEXTS = replace(_TEXTS, stand_in=Architecture("BERT-mini", "bert", 4, 256, 1024, 30522, 4))
_SENTENCES = log_normal(32, 32, 0.6, 512)
RUNS = {
    "lora-chat": _CHATS,
    "pairs": replace(
        _CHATS,
        title="DPO on preference pairs",
        task="pairs",
        batch=4,
        lengths=(960,),
        prompt_share=0.8,
        has_own_loss=True,
    ),
    "full": Run("A full fine-tune", models.QWEN_05B, "language", 8, (1024,)),
    "long-post": Run("Classifying long documents", models.QWEN_05B, "classify", 1, (8192,)),
    "real-width": Run(
        "A wide model that fits",
        models.QWEN_05B,
        "language",
        batch=2,
        lengths=(192,),
        stand_in=replace(models.QWEN_05B, layers=2, vocabulary=151936 // 12),
    ),
    "qlora": replace(
        _CHATS,
        title="QLoRA on short rows",
        batch=4,
        lengths=log_normal(16, 96, 0.4, 256),
        steps=160,
        in_4_bits=True,
        checkpoints=True,
    ),
    "oversized": Run("An oversized batch", models.DISTILBERT, "classify", 64, (512,), fp16=False),
    "fits": Run("Very short steps", models.BERT, "classify", 8, (32,), steps=200),
    "many-modules": replace(
        _CHATS,
        title="A tiny, deep model",
        architecture=models.QWEN_05B,
        batch=4,
        lengths=log_normal(16, 12, 0.4, 32),
        steps=32,
        has_own_loss=True,
        stand_in=Architecture("Deep and narrow", "qwen2", 24, 32, 64, 4096, 2, 2),
    ),
    "padded": Run(
        "Padded sentences", models.BERT_LARGE, "classify", 16, _SENTENCES, 8, 512, fp16=False
    ),
    "long-tailed": _TEXTS,
}


def _lengths_of(texts: list[str]) -> tuple[tuple[int, ...], str]:
    """In BERT's tokens, or in words and marks where its tokenizer is out of reach."""
    from tokenizers import Tokenizer, pre_tokenizers

    try:
        return tuple(map(len, Tokenizer.from_pretrained(TOKENIZER).encode_batch(texts))), ""
    except OSError:
        split = pre_tokenizers.BertPreTokenizer().pre_tokenize_str
        return tuple(len(split(text)) + 2 for text in texts), ", in whole words"


def _real_texts(data: Path) -> Iterator[tuple[str, Run]]:
    """The weights are random, so only the texts' lengths matter."""
    files: dict[str, tuple[Callable[[Path], Sequence[tuple[str, object]]], Path]] = {
        "BANKING77": (read_intents, data / "banking77/train.csv"),
        "GoEmotions": (read_emotions, data / "goemotions/train.tsv"),
    }
    for title, (read, file) in files.items():
        if not file.exists():
            print(f"{title} is left out: there is no {file}. See --data.", file=sys.stderr)
            continue
        texts = [text for text, _ in random.Random(0).choices(read(file), k=16 * _TEXTS.batch)]
        lengths, unit = _lengths_of(texts)
        run = replace(_TEXTS, title=f"BERT on {title}{unit}", lengths=lengths, steps=16)
        yield title.lower(), run


def peers(run: Run, place: torch.device) -> list[str]:
    """Those that are installed, and that suit the run and the device."""
    names = [TRL] if run.task == "pairs" else []
    if run.task == "language" and not run.has_own_loss:
        names = [TRL, LIGER, UNSLOTH] if place.type == "cuda" else [TRL] * bool(run.cap)
    return [name for name in names if importlib.util.find_spec(_PACKAGES[name])]


def setups(run: Run, library: str) -> dict[str, Training]:
    """The batch is halved up to three times. Checkpointing is tried only under a cap."""
    groups = len(set(run.lengths)) > 1 and not run.padded_length
    counts = [count for count in (1, 2, 4, 8) if run.batch % count == 0]
    jobs = [
        Training(run, library, False, count, checkpoints, groups)
        for checkpoints in ((False, True) if run.cap else (False,))
        for count in (counts if run.cap or groups else [1])
    ]
    return {job.describe(): job for job in jobs}


def case_of(run: Run, place: torch.device) -> Case:
    written = Training(run, checkpoints=run.checkpoints)
    contenders = {STOCK: {"as written": written}, TUNED: setups(run, STOCK)}
    if run.padded_length:
        edited = replace(written, pads_to_longest=True)
        contenders[EDITED] = {"pads to the longest row": edited}
    contenders |= {name: setups(run, name) for name in peers(run, place)}
    contenders[OURS] = {"as written": replace(written, is_lean=True)}
    if run.task == "pairs" and TRL in contenders:
        contenders[f"{OURS} on TRL"] = {"as written": replace(written, library=TRL, is_lean=True)}
    tolerance = 2e-2 if place.type == "cuda" else 1e-3
    return Case(run.title, contenders, run.steps, run.cycle, tolerance=tolerance, cap=run.cap)


def cases(place: torch.device, divisor: int, data: Path) -> dict[str, Case]:
    runs = RUNS | dict(_real_texts(data))
    if not importlib.util.find_spec("bitsandbytes"):
        print("QLoRA is left out: bitsandbytes is not installed", file=sys.stderr)
        del runs["qlora"]
    training = {name: case_of(run.scaled(divisor), place) for name, run in runs.items()}
    return training | {"attentions": attentions_case(divisor)}


def fixed_cost_cases(place: torch.device) -> dict[str, Case]:
    """Models so small that there is nothing to save, and only Python shows."""
    bert = Architecture("Tiny", "bert", 1, 16, 16, 100, 1)
    llama = Run("Llama, 1 layer", replace(bert, family="llama", key_heads=1), "language", 4, (8,))
    deep = replace(llama.architecture, layers=24)
    runs = {
        "tiny-classifier": Run("BERT, 1 layer", bert, "classify", 4, (8,), 400),
        "tiny-own-loss": replace(llama, title="Llama, 1 layer, own loss", has_own_loss=True),
        "tiny-deep": replace(llama, title="Llama, 24 layers", architecture=deep),
    }
    return {name: case_of(replace(run, steps=200), place) for name, run in runs.items()}


def _speeds(case: Measurement) -> tuple[float | str, float | str]:
    """Over the script as written and over the best peer, or words where there is no speed."""

    def over(other: Entry) -> float | str:
        if ours := case.entries[OURS].failure:
            return f"leantrainer fails: {ours}"
        return speed_over(case, other) or _ONLY_OURS

    return over(case.entries[STOCK]), over(case.entries[fastest_peer(case)])


def _in_words(speed: float | str) -> str:
    if isinstance(speed, str):
        return speed
    return f"**{speed:.2f}x, slower**" if is_loss(speed) else f"{speed:.2f}x"


def summary(results: Mapping[str, Measurement]) -> dict[str, tuple[float | str, float | str]]:
    """The headline runs, and then every other run that we lose or do not finish."""
    losses = [
        name
        for name, case in results.items()
        if not case.is_sound or is_loss(speed_over(case, case.entries[fastest_peer(case)]))
    ]
    shown = (results[name] for name in (*HEADLINES, *losses) if name in results)
    return {case.title: _speeds(case) for case in shown}


def publish_summary(results: Mapping[str, Measurement], place: torch.device, divisor: int) -> None:
    speeds = summary(results)
    titles = "Run", "Speed against plain `Trainer`", "Against `Trainer` tuned by hand"
    cells = ([run, *map(_in_words, pair)] for run, pair in speeds.items())
    if rows := [dict(zip(titles, row, strict=True)) for row in cells]:
        tables.publish("whole-runs-summary", rows)
    title = "leantrainer's speed against a Trainer that is tuned by hand"
    subtitle = f"Measured on a {'CPU' if place.type == 'cpu' else 'GPU'}"
    subtitle += ", with the models scaled down" if divisor > 1 else ""
    drawing = picture({run: tuned for run, (_, tuned) in speeds.items()}, title, subtitle)
    folder = ROOT / "docs" if os.environ.get(tables.WRITES_DOCS) else BUILD
    (folder / "whole_runs.svg").write_text(drawing)
