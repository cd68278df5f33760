"""The user's own samples, from files or arrays."""
