"""Which roundings an output's error comes from, found by one backward pass.

The gradient of a random projection of the outputs says how far each value's error reaches them.
Roundings are independent, so their squares add up to the outputs' squared error.
"""
