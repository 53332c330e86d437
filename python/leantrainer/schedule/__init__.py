"""Decides what each layer keeps for backward, and how many rows it takes at a time."""
