"""Compares fused and stock steps over the Auto mappings: `python tests/models/sweep.py [name ...]`.

A name is a task, a family or task/family. It fails if any model differs from stock, or if a
whole sweep on transformers 5 misses the targets below. With --recovery it compares split,
packed and recomputed steps instead, and "fused" means that it was both split and packed.
With --layers it compares steps with fused layers, and names the parts of each family that fused.
"""

import gc
import logging
import multiprocessing
import os
import resource
import sys
import warnings
from collections import Counter

if __name__ == "__main__":  # on import it would also take every other test's children offline
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork
    sys.path.append(os.path.dirname(sys.path[0]))  # for the tests' shared helpers

import torch
import transformers

from comparison import DIFFERS, FUSED, UNBUILT, UNFUSED, Outcome, compare, judge_fusion
from fused_layers import judge_layers
from recovered_steps import judge_recovery
from tiny_models import TASKS, Entry, all_entries

_SECONDS_EACH = 60
_BYTES_EACH = 6 * 2**30
_FEWEST_BUILT = 400
_LEAST_FUSED_SHARE = 0.98


def _compare_and_send(entry, pipe, judge):
    resource.setrlimit(resource.RLIMIT_DATA, (_BYTES_EACH, _BYTES_EACH))
    # Each message replaces the last, so a death is laid at the right side's door.
    crashed = Outcome(DIFFERS, "the fused step crashed or hung")
    pipe.send(compare(entry, lambda: pipe.send(crashed), judge))


def compare_in_child(entry, seconds=_SECONDS_EACH, judge=judge_fusion):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_compare_and_send, args=(entry, sender, judge))
    child.start()
    child.join(seconds)
    child.kill()
    child.join()
    outcome = Outcome(UNBUILT, "stock crashed or hung")
    with receiver, sender:
        while receiver.poll():
            outcome = receiver.recv()
    return outcome


def _print_counts(outcomes):
    print(f"\ntorch {torch.__version__}, transformers {transformers.__version__}")
    for task in (*TASKS, "all"):
        counts = Counter(o.verdict for entry, o in outcomes.items() if task in (entry.task, "all"))
        cells = (f"{counts[verdict]:3} {verdict}" for verdict in (FUSED, UNFUSED, DIFFERS, UNBUILT))
        print(f"{task:9}", ", ".join(cells))


def main(words):
    judges = {"--recovery": judge_recovery, "--layers": judge_layers}
    names = [word for word in words if word not in judges]
    judge = next((judges[word] for word in words if word in judges), judge_fusion)
    seconds = _SECONDS_EACH * (5 if judge is judge_recovery else 1)  # it takes several steps
    entries = [e for e in all_entries() if not names or {*e, str(e)}.intersection(names)]
    if not entries:
        return f"no entry is called {' or '.join(names)}"
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    compare(Entry("causal", "llama"), judge=judge)  # each child then has the imports done
    gc.freeze()  # or each collection in a child would walk them
    outcomes = {}
    for entry in entries:
        outcome = outcomes[entry] = compare_in_child(entry, seconds, judge)
        if outcome != Outcome(FUSED):
            print(f"{entry}: {outcome.verdict}: {outcome.detail}", flush=True)
    _print_counts(outcomes)
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    built = len(entries) - counts[UNBUILT]
    if counts[DIFFERS]:
        return "some models differ from stock"
    has_targets = not words and not transformers.__version__.startswith("4.")
    if has_targets and (built < _FEWEST_BUILT or counts[FUSED] < _LEAST_FUSED_SHARE * built):
        return f"fewer than {_FEWEST_BUILT} build, or under {_LEAST_FUSED_SHARE:.0%} of them fuse"
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
