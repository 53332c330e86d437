"""Configs of narrow models that read text, speech and images."""

from typing import Any

import transformers


def _sizes(**changes: Any) -> dict[str, Any]:
    layers = {"num_hidden_layers": 2, "num_attention_heads": 4}
    return {"hidden_size": 64, "intermediate_size": 256} | layers | changes


def llama(**changes: Any) -> Any:
    return transformers.LlamaConfig(**_sizes(vocab_size=300) | changes)


def whisper() -> Any:
    sizes = {"layers": 2, "ffn_dim": 256, "attention_heads": 4}
    return transformers.WhisperConfig(
        d_model=64,
        vocab_size=300,
        max_source_positions=200,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        suppress_tokens=None,
        begin_suppress_tokens=None,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
    )


def ctc(**changes: Any) -> Any:
    return transformers.Wav2Vec2Config(**_sizes(conv_dim=(16,) * 7) | changes)


def llava() -> Any:
    return transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**_sizes(image_size=64, patch_size=8)),
        text_config=llama(),
        image_token_index=299,
        vision_feature_layer=-1,
    )


def qwen2_vl() -> Any:
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    tokens = {"vocab_size": 300, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.Qwen2VLConfig(
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2},
        text_config=_sizes(num_key_value_heads=2, rope_scaling=rope, **tokens),
        image_token_id=299,
    )
