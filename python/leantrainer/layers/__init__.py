"""Leaner ways to compute the parts of a layer."""
