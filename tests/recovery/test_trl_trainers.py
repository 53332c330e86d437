"""TRL's trainers are split inside the layers, with stock's update and stock's logs."""

import pytest
import transformers

from scarcity import schedules_of
from trl_experiments import assert_same_run, model_for, run

pytestmark = pytest.mark.cpu_only("on a GPU, TRL launches Triton kernels")


def reward_model(role):
    config = model_for(role).config
    config.num_labels = 1
    return transformers.LlamaForSequenceClassification(config)


@pytest.mark.parametrize("name", ["SFT", "DPO", "Reward", "KTO", "GRPO"])
def test_with_room_for_two_rows(tmp_path, name):
    options = {"gradient_accumulation_steps": 2}
    options |= {"make_model": reward_model} if name == "Reward" else {}
    stock = run(tmp_path, name, False, **options)
    ours = run(tmp_path, name, True, room=2, **options)
    assert_same_run(ours, stock, 1e-3)
    assert 0 < schedules_of(ours[0])[name == "GRPO"].layer_rows <= 2  # after its generation's
