"""Where the bytes of a batch live: shared memory, its pool, and serialization into it.

Nothing here knows of workers or datasets.
"""
