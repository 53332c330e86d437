"""Shrinks any transformers config, by the names that its sizes go under."""

from leantrainer.compat.hugging_face import ModelConfig

VOCABULARY = 131
ORDINARY_IDS = range(5, 100)  # the rest are left for special tokens
LABELS = 5
PAD = 1
TOKENS = 16

_NAMES_BY_SIZE = {
    VOCABULARY: """vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size
        vocab_size_per_layer_input entity_vocab_size unpadded_vocab_size""",
    128: "max_position_embeddings n_positions max_seq_len",
    48: """intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff d_inner dff n_inner
        hidden_dim ffn_hidden_size intermediate_size_mlp feed_forward_size dense_intermediate_size
        mlp_dim dim_ff shared_intermediate_size prefix_dense_intermediate_size""",
    32: """hidden_size d_model n_embd emb_dim dim embed_dim embedding_size word_embed_proj_dim
        pooler_hidden_size input_embedding_size output_embedding_size lru_width embedding_dim
        attention_hidden_size cross_attention_hidden_size out_hidden_size entity_emb_size""",
    16: """head_dim d_kv d_head dim_head v_head_dim kv_channels global_head_dim q_lora_rank
        kv_lora_rank moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size
        moe_shared_expert_intermediate_size linear_key_head_dim linear_value_head_dim
        index_head_dim hidden_size_per_layer_input mamba_d_state state_size ssm_state_size
        mamba_chunk_size chunk_size o_lora_rank swa_head_dim qk_rope_head_dim""",
    8: "qk_nope_head_dim rotary_dim",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num
        mamba_n_heads mamba_num_heads""",
    2: """num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads
        decoder_attention_heads num_encoder_attention_heads num_decoder_attention_heads
        attention_heads linear_num_key_heads linear_num_value_heads index_n_heads
        num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts o_groups
        swa_num_attention_heads swa_num_key_value_heads num_global_key_value_heads""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_DEPTHS = [
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "encoder_layers",
    "decoder_layers",
    "depth",
    "num_encoder_layers",
    "num_decoder_layers",
]
_TOKEN_IDS = ("_token_id", "_token_index")
# Optional features, which a default config leaves off, stay off.
_NEEDED_WHEN_UNSET = [
    "head_dim",
    "num_key_value_heads",
    "vocab_size",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_group",
    "topk_group",
]


def shrunk_settings(config: ModelConfig, depth: int | None) -> dict:
    """Constructor arguments for a small `config`. A `depth` of None keeps every layer."""
    settings = {}
    spare_ids = list(range(ORDINARY_IDS.stop, VOCABULARY))
    for name, value in vars(config).items():
        if isinstance(value, ModelConfig):
            settings[name] = shrunk_settings(value, depth)
            if value.model_type:
                settings[name]["model_type"] = value.model_type
        elif name in _SIZES and (
            type(value) is int or (value is None and name in _NEEDED_WHEN_UNSET)
        ):
            settings[name] = _SIZES[name] if value != 0 else 0
        elif name in _DEPTHS and type(value) is int and depth:
            settings[name] = min(value, depth)
        elif name == "use_mamba_kernels":
            settings[name] = False
        elif name.endswith(_TOKEN_IDS) and type(value) is int and value >= VOCABULARY:
            settings[name] = spare_ids.pop()
    if "vocab_size" in settings:
        for name in ("pad_token_id", "decoder_start_token_id"):
            if getattr(config, name, None) is None:
                settings[name] = PAD
    return settings
