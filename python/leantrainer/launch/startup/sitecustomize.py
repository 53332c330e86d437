"""Python imports this as it starts, in each process below `leantrainer run` or `patch()`."""

import importlib.util
import os
import sys


def _join() -> None:
    """The process may belong to any installation of Python, and have nothing to do with us."""
    if importlib.util.find_spec("leantrainer"):
        from leantrainer.launch.patching import patch_as_parent_did

        patch_as_parent_did()
    elif importlib.util.find_spec("transformers"):
        sys.stderr.write(
            "leantrainer is not installed for " + sys.executable + ", so its trainers stay stock.\n"
        )


if __name__ == "sitecustomize":
    sys.path.remove(os.path.dirname(__file__))
    try:
        _join()
    finally:
        # Now the one that this file hid. If there is none, `site` expects the error.
        del sys.modules[__name__]
        importlib.import_module("sitecustomize")
