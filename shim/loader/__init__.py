"""One loader over its life, and one epoch of it.
This puts the layers below together, and owns the position.
"""
