"""How batches reach a device: one file for each kind, with its backend and placer.
The registry chooses among them.
"""
