"""Outputs that say little by themselves.

A decision turns a near tie into a large difference, and a saturated activation turns a large
difference into none.
"""
