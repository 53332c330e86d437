"""Counts a step's memory by running it on tensors that hold no data."""
