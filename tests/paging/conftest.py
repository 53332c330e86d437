import signal

import pytest

from paging.paged_runs import use_small_buckets


@pytest.fixture
def small_buckets(monkeypatch):
    use_small_buckets(monkeypatch)


@pytest.fixture
def ctrl_c():
    """A shell starts a background job with SIGINT ignored, and Python then leaves it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
