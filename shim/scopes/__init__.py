"""Which options are in force here, and catching a loader as it is built.

What the options then do to the loader is in loader/.
"""
