"""The length that an error advises runs under the same cap, and is 85% of the longest or more."""

import gc
import math
import re

import pytest
import torch
import torch.nn.functional as F

import leantrainer
from child_process import run_in_child
from experiments import arguments, long_task
from gpus import MIB
from process_memory import memory_cap

pytestmark = [pytest.mark.large, pytest.mark.cpu_only("it caps the host's memory")]
LONGEST = 4096


def own_loss(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits.flatten(0, -2), labels.flatten())


# The task, its loss, and whether it trains. BERT's rows cannot be cut, so they have a limit.
CASES = [("single", None, True), ("masked", own_loss, True), ("masked", None, False)]


def advice_after(folder, case, length, mib=64):
    """None if the run finishes."""
    name, loss, trains = case
    model, data = long_task(name, 2, length, width=8192, max_position_embeddings=LONGEST)
    args = arguments(folder, max_steps=2)
    trainer = leantrainer.Trainer(model, args, train_dataset=data, compute_loss_func=loss)
    gc.collect()
    try:
        with memory_cap(mib * MIB):
            trainer.train() if trains else trainer.predict(data)
    except torch.OutOfMemoryError as error:
        return int(re.search(r"inputs to (\d+) tokens", str(error))[1])
    return None


def check_the_cases(folder):
    for case in CASES:
        assert advice_after(folder, case, 16, mib=1024) is None  # warms the libraries up
        advised = advice_after(folder, case, LONGEST)
        assert advice_after(folder, case, advised) is None, (case, advised)
        assert advice_after(folder, case, math.ceil(advised / 0.85)), (case, advised)


def test_the_advised_length_is_nearly_the_longest(tmp_path):
    run_in_child(check_the_cases, str(tmp_path))
