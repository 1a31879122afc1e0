"""Random moment problems, and a judge of advsvm's answers that uses only NumPy and SciPy.

``problem`` writes one problem twice, ``draws`` chooses it, ``oracle`` bounds its value from below,
and ``judge`` compares. The script ``tests/random_specs.py`` runs the search.
"""
