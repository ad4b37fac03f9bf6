"""How a task becomes a batch: reading samples, seeding, skipping and collating.
The same code runs inline and in a worker.
"""
