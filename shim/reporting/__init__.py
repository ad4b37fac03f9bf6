"""What the user is told: counts, warnings, the report and its advice.

Nothing here changes a batch.
"""
