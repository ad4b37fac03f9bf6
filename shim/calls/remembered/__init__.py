"""Calls whose results the cache keeps: those that read a file, and those that tokenize a text.

Their results depend only on their arguments and their files, so they can be kept with no knowledge
of the dataset. memo.py has the contract, and rememberer.py runs it.
"""
