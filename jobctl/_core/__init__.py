"""``Job``, with its state, limits and events: written once, for any kernel."""
