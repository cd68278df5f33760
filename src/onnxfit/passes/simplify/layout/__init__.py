"""Removing Transposes."""
