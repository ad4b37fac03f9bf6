"""num_workers="auto": a client of the scheduler that changes its number of workers.
The tuner chooses the number.
"""
