"""Runs TRL's trainers on tiny models, and compares two runs."""

import pytest
import transformers

from experiments import assert_near, task
from quantized import trained_update
from scarcity import limit_rows

peft, trl_runs = pytest.importorskip("peft"), pytest.importorskip("benchmarks.loss.trl_runs")
SETTINGS = {
    "max_steps": 2,
    "logging_steps": 1,
    "per_device_train_batch_size": 4,
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_grad_norm": 0.0,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def model_for(role, name="causal", **options):
    model = task(name, **options | ({"hidden_size": 24} if role == "teacher_model" else {}))[0]
    model.lm_head.weight.data *= 1 if role == "model" else 0.9
    return model


def lora():
    return peft.LoraConfig(
        r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )


def run(folder, name, is_lean, make_model=model_for, has_lora=False, room=None, **settings):
    settings = SETTINGS | {"output_dir": str(folder), "use_cpu": True} | settings
    more = {"peft_config": lora()} if has_lora else {}
    trainer = trl_runs.build(name, make_model, settings, is_lean, **more)
    if room:
        limit_rows(trainer.model, room)
    transformers.set_seed(0)
    return trainer, trained_update(trainer)


def assert_same_run(ours, stock, tolerance=1e-4):
    assert_near(ours[1], stock[1], tolerance)
    logs = (trainer.state.log_history[:-1] for trainer, _ in (ours, stock))
    for found, wanted in zip(*logs, strict=True):
        wanted = {key: value for key, value in wanted.items() if "time" not in key}
        assert {key: found[key] for key in wanted} == pytest.approx(
            wanted, rel=tolerance, abs=1e-5, nan_ok=True
        )
