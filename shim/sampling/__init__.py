"""Which indices are in batch N, on which rank, and under which seed.
It loads no sample, and does no I/O.
"""
