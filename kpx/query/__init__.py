"""Asking the running daemon, over a local socket that only root can use."""
