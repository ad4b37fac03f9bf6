"""How batches reach a device.

Each kind of device has one file, with its backend and its placer. The registry chooses among them.
"""
