"""Runs a model's `generate` on as many rows at a time as fit, and gives stock's output."""
