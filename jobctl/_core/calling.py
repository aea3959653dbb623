"""The cause of an exception that a called function raised. Stored pickles name this module."""


class RemoteTraceback(Exception):
    """Where the function raised."""

    def __str__(self) -> str:
        return f"in the function's own process\n{self.args[0].rstrip()}"
