"""The engine that runs tasks in worker processes.
The training process's side is in workers.py, and the worker's in worker_loop.py.
"""
