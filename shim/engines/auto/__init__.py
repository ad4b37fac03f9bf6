"""The option num_workers="auto", which changes a scheduler's number of workers while it runs.

The tuner chooses the number from timings, and the source applies it where that is safe.
"""
