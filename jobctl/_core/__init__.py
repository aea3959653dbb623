"""A job's state, limits and events: written once, for any kernel."""
