"""Health and metrics over HTTP."""

from kpx.serve.health import Health
from kpx.serve.metrics import Metrics
from kpx.serve.server import Server

__all__ = ["Health", "Metrics", "Server"]
