"""Keeps on the host the weights that do not fit the device, and brings each layer's in turn."""
