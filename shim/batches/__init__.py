"""Nested batches: walking, padding and moving them."""
