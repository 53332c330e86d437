"""A healthy run loads neither `estimate` nor lazy predictions, and an error needs no import."""

import subprocess
import sys
from pathlib import Path

ON_FIRST_USE = (
    "leantrainer.evaluation.lazy",
    *(f"leantrainer.estimation.{name}" for name in ("estimator", "experiment", "remedies", "side")),
)
HEALTHY_RUN = """
import sys
from experiments import arguments, task
from leantrainer import Trainer

model, data = task("causal")
args = arguments(sys.argv[1], max_steps=2)
trainer = Trainer(model, args, train_dataset=data, compute_metrics=lambda _: {})
trainer.train()
trainer.evaluate(data)
print(*sys.modules)
"""


def test_a_healthy_run_loads_only_what_it_uses(tmp_path):
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})" + HEALTHY_RUN
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    loaded = output.splitlines()[-1].split()
    assert "leantrainer.recovery.diagnosis" in loaded
    assert [name for name in loaded if name.startswith(ON_FIRST_USE)] == []
