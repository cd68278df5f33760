"""Keeping quantised groups whole, so that runtimes fuse them."""
