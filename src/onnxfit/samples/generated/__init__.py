"""Samples made up from what the graph says of its inputs."""
