"""Linux cgroups, v2 and v1."""
