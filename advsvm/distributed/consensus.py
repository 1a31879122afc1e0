"""The name under which version 1 pickled a `Consensus`."""

from advsvm.sites.consensus import Consensus, consensus

__all__ = ["Consensus", "consensus"]
