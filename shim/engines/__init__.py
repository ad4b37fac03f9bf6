"""Which process runs a task, and when.
It passes tasks to fetch/, and knows nothing of rows.
"""
