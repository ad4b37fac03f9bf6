"""Fast paths turn indices into a batch, with no Python call for each sample.

compiler.py finds each file of rules in this folder. base.py has the contract that rules follow.
"""
