"""Runs other people's commands under `ulimit -d`, alone and through `leantrainer run`.

    python -m benchmarks.training.unedited [sft] [dpo] [grpo] [embeddings]

Each must die alone, and then finish with the losses and the weights that it gives with no cap.
"""

import argparse
import json
import os
import random
import re
import resource
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from benchmarks.harness import tables
from benchmarks.training.architectures import tokenizer_of

HEADROOM = 256 * 2**20  # above a process that has only imported the libraries
TOLERANCE = 1e-3
STEPS, VOCABULARY = 2, 8192
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Threads' stacks, freed tensors and Arrow's reserve would all count towards the cap.
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "MALLOC_ARENA_MAX": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}
# SGD, since Adam would hide a gradient of the wrong size.
SETTINGS = f"""--max_steps {STEPS} --optim sgd --learning_rate 0.1 --max_grad_norm 0 --bf16 false
    --logging_steps 1 --save_steps {STEPS} --report_to none --disable_tqdm true"""
IDLE = """
import psutil, sentence_transformers
from trl import DPOTrainer, GRPOTrainer, SFTTrainer
print(psutil.Process().memory_info().data)
"""
REWARDS = """
def last_digit(completion_ids, **_):
    return [float(ids[0] % 10) for ids in completion_ids]
"""
PUBLISHED = ("Command", "Alone", "With `leantrainer run`", "Relative error of the update")
OUT_OF_MEMORY = re.compile("can't allocate memory|MemoryError|bad_alloc")


@dataclass(frozen=True)
class Job:
    title: str
    program: Sequence[str]
    columns: dict[str, int]  # the words in each
    rows: int  # of a batch
    options: str = ""
    is_encoder: bool = False

    def prepare(self, folder: Path) -> None:
        """Writes a model with random weights, and made-up text."""
        transformers.set_seed(0)
        shape = {"hidden_size": 32, "num_attention_heads": 2, "vocab_size": VOCABULARY}
        if self.is_encoder:
            config = transformers.BertConfig(
                **shape,
                num_hidden_layers=4,
                intermediate_size=2048,
                hidden_dropout_prob=0.0,  # a batch that is split draws other masks
                attention_probs_dropout_prob=0.0,
            )
            model = transformers.BertModel(config)
        else:
            config = transformers.LlamaConfig(
                **shape, num_hidden_layers=2, intermediate_size=64, pad_token_id=0
            )
            model = transformers.LlamaForCausalLM(config)
        model.save_pretrained(folder / "model")
        tokenizer_of(VOCABULARY).save_pretrained(folder / "model")
        rows = (
            {name: _text(words) for name, words in self.columns.items()}
            for _ in range(STEPS * self.rows)
        )
        (folder / "data").mkdir()
        (folder / "data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (folder / "rewards.py").write_text(REWARDS)

    def arguments(self, output: str) -> list[str]:
        paths = f"--model_name_or_path model --dataset_name data --output_dir {output}"
        return (
            f"{paths} --per_device_train_batch_size {self.rows} {SETTINGS} {self.options}".split()
        )


def _text(words: int) -> str:
    return "".join(f"w{random.randrange(3, VOCABULARY)} " for _ in range(words))


def trl_script(name: str) -> str:
    return str(resources.files("trl") / f"scripts/{name}.py")


JOBS = {
    "sft": Job("`trl sft`", ["trl", "sft"], {"text": 255}, rows=16),
    "dpo": Job("`trl dpo`", ["trl", "dpo"], {"prompt": 8, "chosen": 247, "rejected": 247}, rows=8),
    "grpo": Job(
        "TRL's `scripts/grpo.py`",
        [trl_script("grpo")],
        {"prompt": 8},
        rows=64,
        options="--num_generations 8 --max_completion_length 64 --reward_funcs rewards.last_digit",
    ),
    "embeddings": Job(
        "A sentence-transformers script",
        [str(Path(__file__).with_name("embedding_script.py"))],
        {"anchor": 128, "positive": 128},
        rows=32,
        is_encoder=True,
    ),
}


def losses(output: Path) -> list[float]:
    state = json.loads((output / f"checkpoint-{STEPS}/trainer_state.json").read_text())
    return [entry["loss"] for entry in state["log_history"] if "loss" in entry]


def update_error(folder: Path, found: str, expected: str) -> float:
    """The distance between two runs' weights, over the distance that training moved them."""
    start, ours, theirs = (
        load_file(folder / name / "model.safetensors") for name in ("model", found, expected)
    )

    def distance(weights: dict[str, torch.Tensor]) -> float:
        return sum(float((weights[key] - theirs[key]).square().sum()) for key in theirs) ** 0.5

    return distance(ours) / distance(start)


def run(
    command: list[str], folder: Path, cap: int | None = None
) -> subprocess.CompletedProcess[str]:
    """It may fail only by running out of memory under a cap."""

    def limit() -> None:
        if cap:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    variables = os.environ | ENVIRONMENT | {"PATH": path, "HF_HOME": str(folder / "cache")}
    done = subprocess.run(
        command, cwd=folder, env=variables, preexec_fn=limit, capture_output=True, text=True
    )
    if done.returncode and not (cap and OUT_OF_MEMORY.search(done.stderr)):
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done


def fate(done: subprocess.CompletedProcess[str]) -> str:
    """A death is named by the innermost method of a trainer."""
    methods = re.findall(r'trainer\.py", line \d+, in (\w+)', done.stderr) or ["start-up"]
    return f"Dies in `{methods[-1]}`" if done.returncode else "Finishes"


def compare(job: Job, folder: Path, cap: int) -> tuple[tables.Row, bool]:
    """A row of the table, and whether it shows what it should."""
    job.prepare(folder)
    alone = [sys.executable] * job.program[0].endswith(".py") + list(job.program)
    lean = [sys.executable, "-m", "leantrainer", "run", *job.program]
    capped = run(alone + job.arguments("capped"), folder, cap)
    ours = run(lean + job.arguments("lean"), folder, cap)
    row = {"Command": job.title, "Cap": tables.mib(cap), "Alone": fate(capped)}
    row["With `leantrainer run`"] = fate(ours)
    if ours.returncode:
        return row, False
    run(alone + job.arguments("uncapped"), folder)
    found, expected = losses(folder / "lean"), losses(folder / "uncapped")
    error = update_error(folder, "lean", "uncapped")
    row["Losses with `leantrainer run`"] = ", ".join(f"{round(loss, 5) + 0:.5f}" for loss in found)
    row["Losses alone, no cap"] = ", ".join(f"{round(loss, 5) + 0:.5f}" for loss in expected)
    row["Relative error of the update"] = f"{error:.0e}"
    agree = torch.allclose(torch.tensor(found), torch.tensor(expected), TOLERANCE, 1e-5)
    return row, capped.returncode != 0 and agree and error < TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(JOBS)}")
    names = parser.parse_args().names or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"nothing is called {' or '.join(unknown)}")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        cap = int(run([sys.executable, "-c", IDLE], Path(folder)).stdout) + HEADROOM
        rows, verdicts = zip(
            *(compare(JOBS[name], Path(folder, name), cap) for name in names), strict=True
        )
    if len(rows) < len(JOBS) or not all(verdicts):
        os.environ[tables.WRITES_DOCS] = ""
    tables.show_details(rows)
    tables.publish("unedited", [{title: row.get(title, "") for title in PUBLISHED} for row in rows])
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
