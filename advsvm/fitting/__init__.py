"""From clean rows and an adversary to a certified model. Start at ``training.py``."""
