"""Walking, padding and moving nested batches.

This package has only plain functions, which keep no state.
"""
