"""Sums of many terms: which losses are left unexpanded, and the terms that bound one."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from advsvm.errors import TooLarge
from advsvm.spec.expand import FEW_PIECES, Expansion, TooManyPieces, expand, with_theta
from advsvm.spec.interval import Array, Interval
from advsvm.spec.nodes import Node, selection
from advsvm.spec.pieces import Loss, Sum
from advsvm.spec.scalars import Entries, NotSeparable, summands
from advsvm.spec.tables import ONE, Table, added

MAX_SLOPES = 4 * 10**6
"""Each piece of each term has a slope in every coordinate. So many take a solver minutes."""


def loss_of_tree(tree: Node, d: int, row_data: Array | None, n: int) -> Loss:
    """The pieces of a tree, or a `Sum` if there are too many, or if it may pay to split it."""
    expansion = Expansion(tree, d, row_data, n)
    large = expansion.has_features or expansion.most_pieces(expansion.top)[0] > FEW_PIECES
    separable = large and not expansion.mixes_coordinates and _is_separable(tree)
    if not separable:
        with suppress(TooManyPieces):
            return expansion.whole()
    expansion.check_finite()
    zero, one = Loss.flat(d), Interval(np.ones((1, 1, 1)))
    features = selection((tree,), np.arange(1))
    loss = Sum(zero.A, zero.b, features=features, C=one, separable=separable)
    return with_theta(loss, loss.coefficients())


def _is_separable(tree: Node) -> bool:
    try:
        root = Entries()(tree, 0)
        terms = summands(root)
    except NotSeparable:
        return False
    return len(root.coordinates) > 1 and all(len(term.coordinates) <= 1 for term in terms)


def expanded(loss: Loss, row_data: Array | None, n: int) -> Loss:
    """The loss with all its pieces. Past the cap, this raises `TooManyPieces`."""
    if not isinstance(loss, Sum):
        return loss
    if not loss.separable:
        raise TooManyPieces
    return replace(expand(loss.tree, loss.A.shape[2], row_data, n), written=loss.written)


def terms_of(loss: Sum, row_data: Array | None, n: int, pieces: int) -> list[Loss]:
    """Terms whose sum is at least the loss. Those with few ``pieces`` together are joined."""
    expansion = Expansion(loss.tree, loss.A.shape[2], row_data, n)
    top, terms = expansion.top, []
    groups, rest = _grouped(expansion, top, pieces)
    if (slopes := len(groups) * pieces * expansion.d) > MAX_SLOPES:
        raise TooLarge(
            f"The loss is a sum that does not split by coordinate under this adversary. Bounding "
            f"its {len(groups):,} terms one by one takes about {slopes:,} slopes, and the limit is "
            f"{MAX_SLOPES:,}. Use fewer coordinates, or an adversary that splits, such as Box, "
            "MeanSquare or Wasserstein."
        )
    for group in groups:
        try:
            terms.append(expansion.pieces(top.only(group)))
        except TooManyPieces:
            terms += _subadditive(expansion, top.only(group), pieces)
    terms[0] = added([terms[0], top.only(rest).lines(np.zeros(terms[0].count, int))])
    return list(map(expansion.loss, terms))


def _grouped(expansion: Expansion, table: Table, most: int) -> tuple[list[Array], Array]:
    """Masks for the entries of neighbouring maxima that have few pieces together, and the rest."""
    maxima = expansion.expandable(table)
    columns = np.unique(table.column[maxima])
    each = expansion.most_pieces(Table.of(columns, ONE, Interval(np.ones((1, len(columns))))))
    groups: list[list[int]] = []
    pieces = np.inf
    for column, count in zip(columns.tolist(), each.tolist()):
        if pieces * count > most:
            groups.append([])
            pieces = 1.0
        groups[-1].append(column)
        pieces *= count
    return [maxima & np.isin(table.column, group) for group in groups], ~maxima


def _subadditive(expansion: Expansion, weight: Table, pieces: int) -> list[Table]:
    """Terms for one maximum of long sums: ``max_k Σ_g f_kg <= Σ_g max_k f_kg``."""
    branches = expansion.branches_of(weight.column[0])
    groups, rest = _grouped(expansion, branches, pieces)
    if not groups:
        raise TooManyPieces
    others, terms = branches.only(rest), []
    share = replace(others, values=others.values / len(groups))
    for group in groups:
        own = added([branches.only(group), share])
        try:
            terms.append(expansion.pieces(expansion.maximum(own, weight)))
        except TooManyPieces:  # the long sum lies deeper, and a maximum of maxima is one maximum
            terms += _subadditive(expansion, expansion.maximum(own, weight, flat=True), pieces)
    return terms
