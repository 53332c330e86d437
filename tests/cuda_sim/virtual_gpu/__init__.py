"""PyTorch's real CUDA build over a stand-in runtime. See docs/internals/simulator.md."""

import os

IS_RUNNING = "VIRTUAL_GPU_LIBRARY" in os.environ
