"""What every layer needs to live in another program."""
