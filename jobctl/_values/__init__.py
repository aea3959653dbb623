"""Plain data: nothing here calls a kernel."""
