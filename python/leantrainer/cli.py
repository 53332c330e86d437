"""The `leantrainer` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import NoReturn

from leantrainer.launch import command, flags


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


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [settings] (script.py | -m module | program) [its arguments]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="as for python")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    flags.add_flags(parser)


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> NoReturn:
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    try:
        config = flags.config_from(options)
        command.become(command.command_line(words, options.is_module), config)
    except (TypeError, ValueError) as error:
        parser.error(str(error))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="leantrainer")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="check each device against PyTorch, for a bug report")
    _add_estimate(commands.add_parser("estimate", help="count the memory that a run needs"))
    # Abbreviations would be looked for among the script's own arguments too.
    run = commands.add_parser(
        "run", help="run an unedited script with its trainers made lean", allow_abbrev=False
    )
    _add_run(run)
    options = parser.parse_args(argv)
    if options.command == "run":
        _run(run, options)
    if options.command == "estimate":
        return _estimate(options)

    from leantrainer.ops.doctor import run_doctor

    return 0 if run_doctor() else 1
