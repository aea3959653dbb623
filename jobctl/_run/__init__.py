"""Running one command or one function to its end."""
