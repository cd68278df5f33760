"""Run models on samples, and compare what they give."""
