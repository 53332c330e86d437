"""Models at their real sizes, and the one rule that scales them down to a CPU.

Dividing widths, vocabularies and lengths by 8 divides weights, activations, logits and attention
matrices by 64 alike. Halving the layers, and the vocabulary once more, halves them all again. So
each keeps its share of the cap, and the head its share of the work.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

T4_BYTES = int(14.5 * 2**30)
_TEMPLATE = "{% for turn in messages %}{{ turn.content }}{% endfor %}"


def scaled_cap(divisor: int) -> int:
    return T4_BYTES // divisor**2 // _layer_divisor(divisor)


def _layer_divisor(divisor: int) -> int:
    return min(divisor, 2)


def vocabulary_divisor(divisor: int) -> int:
    return divisor * _layer_divisor(divisor)


@dataclass(frozen=True)
class Architecture:
    name: str
    family: Literal["bert", "distilbert", "llama", "qwen2"]
    layers: int
    hidden: int
    inner: int
    vocabulary: int
    heads: int
    key_heads: int = 0  # if fewer than `heads`
    is_eager: bool = False  # builds its attention matrices

    def scaled(self, divisor: int) -> "Architecture":
        """Very narrow heads are slow, so heads are fewer unless their matrices take memory."""
        group = self.heads // (self.key_heads or self.heads)
        groups = self.heads // group
        if not self.is_eager:
            groups = max(groups // divisor, 1)
        return replace(
            self,
            layers=self.layers // _layer_divisor(divisor),
            hidden=self.hidden // divisor,
            inner=self.inner // divisor,
            vocabulary=self.vocabulary // vocabulary_divisor(divisor),
            heads=groups * group,
            key_heads=groups,
        )

    def config(self, length: int) -> Any:
        """Without dropout, so that the contenders' losses can be compared."""
        import transformers

        sizes: dict[str, Any] = {
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "hidden_dim" if self.family == "distilbert" else "intermediate_size": self.inner,
            "vocab_size": self.vocabulary,
            "num_attention_heads": self.heads,
            "max_position_embeddings": length,
            "pad_token_id": 0,
        }
        if self.family in ("llama", "qwen2"):
            sizes |= {"num_key_value_heads": self.key_heads, "tie_word_embeddings": True}
            sizes |= {"use_cache": False}
        config = transformers.AutoConfig.for_model(
            self.family, attn_implementation="eager" if self.is_eager else "sdpa", **sizes
        )
        config.update(
            {name: 0.0 for name, x in config.to_dict().items() if "dropout" in name and x}
        )
        return config


BERT = Architecture("BERT-base", "bert", 12, 768, 3072, 30522, 12)
BERT_LARGE = Architecture("BERT-large", "bert", 24, 1024, 4096, 30522, 16)
DISTILBERT = Architecture("DistilBERT", "distilbert", 6, 768, 3072, 30522, 12, is_eager=True)
QWEN_05B = Architecture("Qwen2.5-0.5B", "qwen2", 24, 896, 4864, 151936, 14, 2)
LLAMA_1B = Architecture("Llama-3.2-1B", "llama", 16, 2048, 8192, 128256, 32, 8)
QWEN_15B = Architecture("Qwen2.5-1.5B", "qwen2", 28, 1536, 8960, 151936, 12, 2)
QWEN_3B = Architecture("Qwen2.5-3B", "qwen2", 36, 2048, 11008, 151936, 16, 2)
QWEN_7B = Architecture("Qwen2.5-7B", "qwen2", 28, 3584, 18944, 152064, 28, 4)
LLAMA_8B = Architecture("Llama-3.1-8B", "llama", 32, 4096, 14336, 128256, 32, 8)
QWEN_14B = Architecture("Qwen2.5-14B", "qwen2", 48, 5120, 13824, 152064, 40, 8)


def tokenizer_of(words: int, **options: Any) -> Any:
    """Word number 7 is "w7". The first pads, and the third ends a text."""
    import tokenizers
    import transformers

    model = tokenizers.models.WordLevel({f"w{index}": index for index in range(words)}, "w1")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="w0",
        eos_token="w2",
        chat_template=_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
        **options,
    )
