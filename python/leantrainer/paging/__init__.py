"""Keeps gradients and optimizer state off the device when they do not fit on it."""
