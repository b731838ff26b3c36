"""Failures that users see as one line, with the exit code each one gives."""


class KpxError(Exception):
    """Something on the node or in the cluster is missing. The message names the cause and the remedy."""

    exit_code = 1


class InputError(KpxError):
    """A file, flag or argument cannot be used. No rule has been changed."""

    exit_code = 2
