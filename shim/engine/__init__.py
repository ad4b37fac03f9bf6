"""How batches get made: inline or in workers, and the memory that they travel in."""
