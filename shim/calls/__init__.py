"""Faster forms of the library calls that a dataset or a collate_fn makes, as it runs as written.

base.py has the contract, and replacer.py runs it. Each library's replacements have one file.
"""
