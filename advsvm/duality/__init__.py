"""Duality for any CVXPY problem: its dual, its KKT conditions, and bounds on its optimum."""
