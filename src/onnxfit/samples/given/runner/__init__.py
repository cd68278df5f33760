"""A folder of its own, since a runner's neighbours are on its path."""
