"""The `leantrainer` command."""

import argparse
import json
import sys
from collections.abc import Sequence


def _add_estimate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hub, a folder, or a config.json")
    parser.add_argument("--batch-size", type=int, default=16, help="default: %(default)s")
    parser.add_argument("--seq-len", type=int, default=512, help="default: %(default)s")
    parser.add_argument(
        "--device",
        default="t4",
        help="a GPU such as t4 (default), l4 or a100, a size such as 24GiB, cuda, or cpu",
    )
    parser.add_argument(
        "--task",
        help="causal-lm, masked-lm, seq2seq, sequence-classification, token-classification, "
        "question-answering, image-classification, image-text-to-text, speech-seq2seq, ctc or "
        "audio-classification; default: the class that the config names",
    )
    parser.add_argument(
        "--precision", help="fp32 (default), fp16 or bf16 (mixed), pure-fp16 or pure-bf16"
    )
    parser.add_argument(
        "--optimizer", default="adamw", help="adamw (default), adamw_8bit, adafactor, sgd, ..."
    )
    parser.add_argument("--eval-rows", type=int, default=0, help="rows whose predictions are kept")
    parser.add_argument("--lora-rank", type=int, help="train LoRA adapters on the linear layers")
    parser.add_argument("--quantization", help="4bit or 8bit, for the frozen weights under LoRA")
    parser.add_argument("--checkpointing", action="store_true", help="gradient checkpointing")
    parser.add_argument("--accumulation", type=int, default=1, help="batches to an optimizer step")
    parser.add_argument(
        "--host-memory", help="free RAM, such as 29GiB; default: a free Colab's, or what is here"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def _estimate(options: argparse.Namespace) -> int:
    from leantrainer.estimation.estimator import estimate

    others = ("command", "model", "json")
    settings = {name: value for name, value in vars(options).items() if name not in others}
    try:
        result = estimate(options.model, **settings)
    except ValueError as error:
        print(f"leantrainer estimate: {error}", file=sys.stderr)
        return 2
    print(json.dumps(result.to_dict(), indent=2) if options.json else result)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="leantrainer")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check each device against PyTorch, for a bug report")
    _add_estimate(commands.add_parser("estimate", help="count the memory that a run needs"))
    options = parser.parse_args(argv)
    if options.command == "estimate":
        return _estimate(options)

    from leantrainer.ops.doctor import run_doctor

    return 0 if run_doctor() else 1
