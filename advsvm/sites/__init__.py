"""`consensus`: a sum of convex problems whose owners exchange only parameters and prices."""
