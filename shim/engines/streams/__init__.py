"""What only iterable datasets need: their tasks, rebatching, replay and the ranks' agreement.
The scheduler sees just a source of tasks.
"""
