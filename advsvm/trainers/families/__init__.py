"""One `Objective` for each family of adversaries, listed in ``choice.py``.

To add one, copy ``error_bars.py``; ``docs/trainers.md`` has the steps.
"""
