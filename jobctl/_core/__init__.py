"""Jobs, runs, events and pools: written once, for any kernel."""
