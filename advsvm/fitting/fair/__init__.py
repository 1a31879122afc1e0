"""The local search for a two-class model that treats groups alike. Start at ``training.py``."""
