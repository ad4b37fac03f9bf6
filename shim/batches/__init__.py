"""Nested batches: walking and padding them."""
