"""Finds a model's head and fuses it with whatever loss the model or the user applies."""

# Importing these registers their handlers. Those that keep more of the logits lazy must come first.
from leantrainer.head import deferred_ops, row_ops, shape_ops, sharded  # noqa: F401

# isort: split
from leantrainer.head import fused_ops, token_ops  # noqa: F401

# isort: split
from leantrainer.head import formula_ops, temperatures  # noqa: F401
