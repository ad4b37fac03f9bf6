"""Indices to a batch, with no Python call for each sample.
Each file of rules is found by the compiler. base.py has their contract.
"""
