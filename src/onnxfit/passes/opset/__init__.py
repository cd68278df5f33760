"""Restating one node for another opset."""
