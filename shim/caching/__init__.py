"""Where the options `cache` and `cache_dir` keep their entries, and how those are keyed.

What is kept is decided elsewhere: by calls/remembered/, fastpaths/images/cached.py and
fetch/cached.py. Start reading at store.py.
"""
