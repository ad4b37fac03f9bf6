"""The command line: `run`, `demo` and `check`.

No other part of the library imports this package.
"""
