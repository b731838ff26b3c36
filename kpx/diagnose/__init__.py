"""Tells operators why a Service does not work, from the same plan that the daemon programs."""
