"""Recurrent layers, fused or left as loops."""
