"""The trusted part: it bounds a problem as written, from any candidate, and calls no solver.

Start with ``checker.py``. The theorem that it proves is in the manual, under "Certificates".
"""
