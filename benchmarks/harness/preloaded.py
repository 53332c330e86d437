"""What every contender on a CPU would import. Nothing here may start a thread, since they fork."""

import contextlib
import gc
import importlib

_MODULES = (
    "peft",
    "torch._dynamo",
    "transformers.models.bert.modeling_bert",
    "transformers.models.distilbert.modeling_distilbert",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen2.modeling_qwen2",
    "leantrainer.trainer",
    "trl.trainer.sft_trainer",
    "trl.trainer.dpo_trainer",
)

for name in _MODULES:
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(name)
gc.freeze()  # or a collection in a contender would copy every page that these objects lie in
