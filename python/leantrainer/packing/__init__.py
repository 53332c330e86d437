"""Computes only the positions that matter, by skipping a batch's padding."""
