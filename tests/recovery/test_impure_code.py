"""Random impure code, and memory that runs out at a random operation.

Either the update and the calls that the code saw are stock's, or the error is clear and no weight
has moved.
"""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

from experiments import arguments, assert_near, flat_weights, padded_task, task
from scarcity import PATCHES, STYLES, always_tight, fail_at_operation, lean_class

pytestmark = pytest.mark.usefixtures("packed_at_any_size")
HABITS = (
    *("average", "queue", "python_draw", "numpy_draw", "own_generator", "edits_batch", "iterator"),
    *("lasting_hook", "passing_hook", "penalty_first", "adversarial", "gradient_norm", "twice"),
    *("reads_padding_later", "buffer", "global"),
)
total = 0.0


def impure_trainer(habits):
    class Impure(transformers.Trainer):
        def set_up(self):
            global total
            total, self.calls, self.average, self.states = 0.0, [], 1.0, []
            self.queue = torch.zeros(6, 16, device=self.args.device)
            self.generator = torch.Generator().manual_seed(0)
            self.factors = iter(np.linspace(1, 2, 99).tolist()) if "iterator" in habits else None
            self.model.register_buffer("seen", torch.zeros((), device=self.args.device))
            if "lasting_hook" in habits:
                self.layer().register_forward_hook(self.collect)

        def layer(self):
            return self.model.bert.encoder.layer[0].intermediate

        def collect(self, module, inputs, output):
            self.calls.append(("hook", tuple(output.shape)))
            self.states.append(output)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            global total
            self.calls.append(("loss", inputs["input_ids"].tolist()))
            if "edits_batch" in habits:
                inputs["labels"].add_(1).remainder_(3)
            hook = "passing_hook" in habits and self.layer().register_forward_hook(self.collect)
            outputs = model(**inputs, output_hidden_states=True)
            if hook:
                hook.remove()
            loss, states = outputs.loss, outputs.hidden_states[-1]
            loss = loss + sum(state.abs().mean() for state in self.states)
            self.states.clear()
            if "twice" in habits:
                loss = loss + F.mse_loss(outputs.logits, model(**inputs).logits.flip(0))
            if "queue" in habits:
                loss = loss + (states[:, 0] @ self.queue.clone().T / 16).logsumexp(-1).mean()
                self.queue.copy_(torch.cat([states[:, 0].detach(), self.queue])[:6])
            if "reads_padding_later" in habits and self.state.global_step:
                loss = loss + states.mean(1).square().mean()
            if "gradient_norm" in habits:
                (slope,) = torch.autograd.grad(
                    loss, model.bert.pooler.dense.bias, retain_graph=True
                )
                loss = loss / (1 + slope.norm())
            if "average" in habits:
                self.average = (self.average + loss.item()) / 2
            total += 0.1 * ("global" in habits)
            model.seen += "buffer" in habits
            factor = (1 + total + model.seen.item() / 9) / self.average
            factor *= next(self.factors) if self.factors else 1
            factor *= 1 + random.random() * ("python_draw" in habits)
            factor *= 1 + np.random.rand() * ("numpy_draw" in habits)
            return (
                loss
                * factor
                * (
                    1
                    + torch.rand((), generator=self.generator).item() * ("own_generator" in habits)
                )
            )

        def training_step(self, model, inputs, num_items_in_batch=None):
            self.calls.append(("step", inputs["input_ids"].tolist()))
            if "penalty_first" in habits:
                self.accelerator.backward(model.bert.pooler.dense.weight.square().sum())
            loss = super().training_step(model, inputs, num_items_in_batch)
            if "adversarial" in habits:
                table = model.get_input_embeddings().weight
                clean = table.data.clone()
                table.data.add_(table.grad / table.grad.norm())
                self.accelerator.backward(self.compute_loss(model, inputs))
                table.data = clean
            return loss

    return Impure


def run_case(folder, seed):
    """Whether the run finished."""
    rng = random.Random(seed)
    habits = set(rng.sample(HABITS, rng.randint(1, 4)))
    build, accumulation = rng.choice([task, padded_task]), rng.choice([1, 1, 2])
    print(habits, build.__name__, accumulation)
    args = arguments(
        folder, max_steps=2, gradient_accumulation_steps=accumulation, learning_rate=0.01
    )

    def trainer_of(cls):
        model, data = build("single")
        trainer = cls(model, args, train_dataset=data)
        trainer.set_up()
        transformers.set_seed(0)
        return trainer

    cls = impure_trainer(habits)
    stock = trainer_of(cls)
    before = flat_weights(stock.model)
    stock.train()
    ours, weights_after_steps = trainer_of(lean_class(cls, rng.choice(STYLES[1:]))), [before]

    class Note(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **kwargs):
            weights_after_steps.append(flat_weights(model))

    ours.add_callback(Note)
    always_tight()
    left = fail_at_operation(rng.randint(1, 150 * accumulation))
    try:
        ours.train()
    except torch.OutOfMemoryError as error:
        assert "The step was not run again: " in str(error)
        # Adversarial training moves a weight itself, which stock's error would leave moved too.
        assert "adversarial" in habits or torch.equal(
            flat_weights(ours.model), weights_after_steps[-1]
        )
        return False
    assert left[0] <= 0
    assert_near(flat_weights(ours.model) - before, flat_weights(stock.model) - before)
    assert ours.calls == stock.calls
    assert ours.model.seen == stock.model.seen
    return True


@pytest.mark.parametrize("first_seed", range(0, 48, 12))
def test_stocks_update_and_calls_or_a_clear_error(tmp_path, first_seed):
    finished = 0
    for seed in range(first_seed, first_seed + 12):
        with PATCHES:
            finished += run_case(tmp_path, seed)
    assert finished >= 8
