"""One `Objective` for each family of adversaries, with the worst case of a single row."""
