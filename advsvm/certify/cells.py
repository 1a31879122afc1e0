"""The cells of a problem: closed sets on each of which the loss is one affine piece.

There is a cell for each piece of the loss, and for each way to choose a largest branch of every
function that is cut along its kinks. Take any point of the support, the piece that the loss equals
there, and the branches that are largest there. The point lies in that cell, so a bound that holds
on every cell holds on the whole support.
"""

from dataclasses import dataclass
from math import prod
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp

from advsvm.spec.interval import Array
from advsvm.spec.nodes import Node, constant
from advsvm.spec.problem import Problem
from advsvm.spec.tracing import Condition, Constraint

_LEADS: WeakKeyDictionary[Node, Constraint] = WeakKeyDictionary()


@dataclass(frozen=True)
class Cells:
    """``B`` cells.

    Attributes
    ----------
    piece
        The piece of the loss that each earns, ``(B,)``.
    support, regions
        The conditions that points of a cell meet: those of the spec and the cuts, and those of
        the loss.
    winners
        For each function that is cut, which branch ``(B, size, k)`` it equals on each cell.
    """

    piece: Array
    support: list[Condition]
    regions: list[Condition]
    winners: dict[Node, Array]

    @property
    def count(self) -> int:
        return len(self.piece)

    @property
    def conditions(self) -> list[Condition]:
        return [*self.support, *self.regions]


def kinks_of(problem: Problem) -> tuple[Node, ...]:
    """The piecewise-linear functions inside the moments, which are all that may be cut."""
    moments = [moment for c in problem.moments for moment in c.moments]
    return tuple(
        node for moment in moments for node in moment.walk() if node.random and node.branches
    )


def branch_table(kink: Node) -> Node:
    """The branches ``(size, k)`` of a piecewise-linear function."""
    assert kink.branches
    return kink.branches


def branch_counts(kinks: tuple[Node, ...]) -> list[int]:
    """How many branches each entry of each function has."""
    return [branch_table(node).shape[1] for node in kinks for _ in range(node.size)]


def cut_into_cells(problem: Problem, kinks: tuple[Node, ...] = ()) -> Cells:
    kinks = tuple(node for node in kinks_of(problem) if node in kinks) if kinks else ()
    counts = [problem.loss.count, *branch_counts(kinks)]
    B = prod(counts)
    piece, *choices = np.unravel_index(np.arange(B), counts)
    everywhere = [*problem.support, *(c.squared for c in problem.support if c.squared)]
    support = [Condition(c, np.ones((B, c.slack.size), bool)) for c in everywhere]
    winners = {}
    for node in kinks:
        k = branch_table(node).shape[1]
        chosen, choices = np.column_stack(choices[: node.size]), choices[node.size :]
        winners[node] = chosen[..., None] == np.arange(k)
        if k > 1:
            support.append(
                Condition(_leads(node), np.repeat(winners[node].reshape(B, -1), k - 1, 1))
            )
    regions = [Condition(r.constraint, r.binds[piece]) for r in problem.loss.regions]
    return Cells(piece, support, regions, winners)


def _leads(node: Node) -> Constraint:
    """That each branch is at least each of its rivals. A cell is bound where its branch leads."""
    if node not in _LEADS:  # a dual point names this very object
        table = branch_table(node)
        k = table.shape[1]
        branch, rival = np.nonzero(~np.eye(k, dtype=bool))
        differences = sp.kron(sp.eye_array(node.size), np.eye(k)[branch] - np.eye(k)[rival], "csr")
        matrix = sp.csr_array(differences @ table.data)
        _LEADS[node] = Constraint(
            "<=", constant(0.0), Node("linear", matrix.shape[:1], table.args, matrix)
        )
    return _LEADS[node]
