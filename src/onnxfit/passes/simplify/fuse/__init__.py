"""Turning several nodes into one."""
