import logging

import pytest


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """A command run in this process sets up logging, which would reach into later tests."""
    root, ours = logging.getLogger(), logging.getLogger("kpx")
    handlers, levels = root.handlers[:], (root.level, ours.level)
    yield
    root.handlers[:] = handlers
    root.setLevel(levels[0])
    ours.setLevel(levels[1])
