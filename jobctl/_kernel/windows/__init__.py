"""Windows Job Objects."""
