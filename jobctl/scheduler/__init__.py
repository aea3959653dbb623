"""Running many commands on one machine, each admitted by its requests and held to its limits."""

__all__: list[str] = []
