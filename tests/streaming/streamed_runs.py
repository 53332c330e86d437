"""A model whose layers take far more than a step on it does, and a device too small for them."""

import contextlib
import functools

import pytest
import torch
import transformers

import leantrainer
from experiments import arguments, averaging
from gpus import PLACE, room
from leantrainer.ops.self_check import failed_self_check
from leantrainer.streaming.residence import Residence

# Each weight is under 1 MiB, which the GPU's allocator serves in blocks of 2 MiB and not of 20.
SHAPE = {"hidden_size": 128, "intermediate_size": 2000, "num_hidden_layers": 8}  # 26 MiB
ROOM_MIB = 22


@functools.cache
def _weights(tied):
    torch.manual_seed(0)
    sizes = SHAPE | {"vocab_size": 211, "num_attention_heads": 4, "pad_token_id": 0}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=tied, initializer_range=0.05)
    return transformers.LlamaForCausalLM(config)


def saved_llama(folder, tied=False):
    _weights(tied).save_pretrained(folder)
    return folder


def loaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def offloaded(folder, places=("disk",), **options):
    """As device_map="auto" places it: the first layers on the device, and the rest in `places`."""
    main = 0 if PLACE.type == "cuda" else "cpu"
    layers = {f"model.layers.{n}": places[n % len(places)] if n > 1 else main for n in range(8)}
    ends = dict.fromkeys(("model.norm", "model.rotary_emb"), places[-1])
    device_map = {"model.embed_tokens": main, "lm_head": main} | layers | ends
    return loaded(folder, device_map=device_map, offload_folder=folder / "spill", **options)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**config))


def rows(count=4, length=6):
    tokens = torch.randint(3, 211, (count, length), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]


def trainer_for(model, folder, cls=leantrainer.Trainer, lean=None, **options):
    args = arguments(folder, **{"max_steps": 2, "logging_steps": 1} | options)
    more = {"lean": lean} if lean else {}
    return averaging(cls(model, args, train_dataset=rows(), eval_dataset=rows(), **more))


def trained(model):
    weights = (weight for weight in model.parameters() if weight.requires_grad)
    return torch.cat([weight.detach().cpu().flatten().double() for weight in weights])


def update_of(trainer, **options):
    before = trained(trainer.model)
    trainer.train(**options)
    return trained(trainer.model) - before


def small_device():
    return room(ROOM_MIB) if PLACE.type == "cuda" else contextlib.nullcontext()


def streamed_bytes():
    return sum(home.nbytes for home in Residence.on(PLACE).homes if not home.is_resident)


def notes_of(trainer):
    return " ".join(trainer.lean_report().notes.values())


def warm_up(folder):
    """A GPU's first-use checks take more than the room that these tests leave."""
    if PLACE.type == "cuda":
        config = transformers.LlamaConfig(
            **_weights(False).config.to_dict() | {"num_hidden_layers": 1}
        )
        trainer = trainer_for(transformers.LlamaForCausalLM(config), folder, max_steps=1)
        trainer.train()
        trainer.predict(rows())
        for check in ("paging", "tokens", "RMSNorm", "gated activation", "rotary embedding"):
            assert failed_self_check(PLACE, check, torch.float32) is None
