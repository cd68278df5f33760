"""Converting or checking every model of a folder or a bundle."""
