"""Running a number of steps, and logging from inside them. Optional for users of a scope."""
