"""Running a hand-written `__getitem__` once on stand-ins, to learn what it does to a whole batch.

trace.py explains the method. The other files each give one kind of value its allowed operations.
"""
