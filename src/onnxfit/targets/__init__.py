"""What each runtime accepts, as data."""
