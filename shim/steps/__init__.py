"""The executor, step closures and summaries.

They work with any loader, and the loader knows nothing of them.
"""
