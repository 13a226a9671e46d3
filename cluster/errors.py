"""The two failures that are reported as a message, with no traceback."""


class UserError(Exception):
    """A mistake in the user's settings or data. The message names the file, key, shard or sample. Exit status 2."""


class RunError(Exception):
    """A failure whose cause is known and is no mistake of the user's, such as a full disk. Exit status 1."""
