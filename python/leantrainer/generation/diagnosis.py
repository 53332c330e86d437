"""Says why a generation does not fit. Its caller may catch that, so gradients are left alone."""

from collections.abc import Iterator

from leantrainer.base.gauges import free_bytes
from leantrainer.base.oom import Failure, LibraryError, OutOfMemoryError
from leantrainer.base.sizes import format_size
from leantrainer.generation.calls import GenerateCall


class GenerationMemoryError(OutOfMemoryError):
    """One row does not fit, or the call could not be split."""


def _cache_bytes(call: GenerateCall) -> int:
    """Of one row at its longest, with full attention. 0 if the config does not say."""
    config = call.model.config.get_text_config(decoder=True)
    names = ("num_hidden_layers", "num_attention_heads", "hidden_size")
    layers, heads, width = (getattr(config, name, None) for name in names)
    if not (isinstance(layers, int) and isinstance(heads, int) and isinstance(width, int)):
        return 0
    head_size = getattr(config, "head_dim", None) or width // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return 2 * layers * key_heads * head_size * call.row_size * call.model.dtype.itemsize


def _advice(call: GenerateCall, failure: Failure) -> Iterator[str]:
    config = call.config
    if call.why_whole and call.rows > 1:
        yield "Generate fewer rows in each call."
    if config.return_dict_in_generate and (config.output_scores or config.output_logits):
        yield "Do without output_scores and output_logits, which keep every row's at every step."
    yield "Shorten the prompts, or lower max_new_tokens."
    if config.num_beams > 1:
        yield "Lower num_beams."
    if failure.device.type == "cuda" and config.cache_implementation is None:
        yield 'cache_implementation="offloaded" keeps most of the cache in RAM, and is slower.'


def explain(call: GenerateCall, failure: Failure, quotes_allocator: bool) -> RuntimeError:
    free = format_size(max(free_bytes(failure.device), 0))
    error: RuntimeError
    if failure.had_plenty:
        doubt = f"A shortage can give this error, but {free} was free during this generation."
        error = LibraryError(f"{failure.cause}\n{doubt}")
    else:
        size = _cache_bytes(call)
        cache = f"up to about {format_size(size)}" if size else "more with each token"
        is_whole = call.why_whole and call.rows > 1
        lines = [
            f"Not enough memory on {failure.device} for generation from {call.prompts}, with up to "
            f"{call.new_tokens} new tokens: each row's cache takes {cache}, and {free} is free.",
            f"The call was not split: {call.why_whole}."
            if is_whole
            else "One row does not fit beside the call's outputs.",
            "What would help:",
            *(f"  - {item}" for item in _advice(call, failure)),
        ]
        error = GenerationMemoryError("\n".join(lines + [failure.message] * quotes_allocator))
    error.__cause__ = failure.cause
    return error
