"""`solve`: the optimum of a user's own problem, with its worst cases, bounded from both sides."""
