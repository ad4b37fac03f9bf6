"""Walking, padding and moving nested batches.
These are plain functions, with no state.
"""
