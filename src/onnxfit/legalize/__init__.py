"""Make a graph valid, and fit it to a target."""
