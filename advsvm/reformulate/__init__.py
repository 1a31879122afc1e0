"""From a problem to a smaller problem or a conic program, and the way back. None of it is trusted.

``planner.py`` picks the rules, and ``rules/`` holds one in each file.
"""
