"""The worst case on a Dask array: each block is certified beside its rows, and the bounds add."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from advsvm.audits.auditor import Auditor
from advsvm.audits.findings import Finding, combine, in_chunk
from advsvm.certify.certificate import Certificate, judge, warn_unless_ok
from advsvm.certify.families.comparison import disagreement
from advsvm.certify.upper import upper_bound
from advsvm.display import Report
from advsvm.distributed.blocks import Block
from advsvm.distributed.budget import bound_any_split, share_budget
from advsvm.distributed.sample import Census
from advsvm.errors import SpecError
from advsvm.solvers.evaluation import evaluate
from advsvm.solvers.slopes import complete
from advsvm.spec.adversary import Adversary, with_current_values
from advsvm.spec.family import Family
from advsvm.spec.lock import ONE_AT_A_TIME
from advsvm.spec.presets import Wasserstein
from advsvm.spec.recognition import recognise
from advsvm.spec.tracing import trace


@dataclass(frozen=True, repr=False, eq=False)
class BlockAudit(Report):
    """The result of ``worst_case``, less the distributions and multipliers of the rows.

    ``values`` is a Dask array, held by the workers.
    """

    value: float
    values: Any
    certificate: Certificate
    attained: bool
    form: str

    def _report(self) -> tuple[str, dict[str, object]]:
        bounds = self.certificate
        verdict = f"ok, gap {bounds.gap:.1e}" if bounds.ok else f"NOT ok. {bounds.reason}"
        fields = {"value": self.value, "certificate": verdict, "attained": self.attained}
        return f"Worst case, mean of {len(self.values)} rows", {**fields, "form": self.form}


def audit_blocks(
    auditor: Auditor, adversary: Adversary, X: Any, y: Any, row_data: Any
) -> BlockAudit:
    """The worst case of the auditor's loss on all the rows."""
    import dask
    import dask.array as da

    tol, adversary = auditor.options.tol, with_current_values(adversary)
    census = Census(X, y, None, row_data)
    workers, blocks = census.workers, census.blocks
    sizes = np.array([tally.rows for tally in census.tallies])
    shares, starts = sizes / sizes.sum(), (sizes.cumsum() - sizes).tolist()
    (ball,) = workers.collect(partial(_pooled, adversary), blocks[:1])
    doubts = [] if ball is None else workers.collect(partial(_doubt, adversary, ball), blocks)
    held: list = []

    def examine(adversaries: list[Adversary]) -> list[Finding]:
        held[:] = workers.map(partial(_examine, auditor), adversaries, blocks, starts)
        return workers.collect(_finding, held)

    if ball is None or ball.sigma == 0:  # the blocks share nothing
        found, upper = examine([adversary] * len(blocks)), None
    else:
        found, price = share_budget(examine, ball, shares, tol)
        prove = partial(_prove, auditor, price)
        upper = bound_any_split(lambda balls: workers.collect(prove, balls, blocks), ball, shares)
    whole = combine(found, sizes, tol, upper)
    certificate = whole.bounds
    if any(doubts):
        hint = next(filter(None, doubts))
        certificate = judge(-np.inf, np.inf, certificate.residual, tol=tol, hint=hint)
    warn_unless_ok(certificate)
    parts = [dask.delayed(pair, traverse=False)[1] for pair in held]
    values = da.concatenate([da.from_delayed(part, (n,), float) for part, n in zip(parts, sizes)])
    return BlockAudit(certificate.upper, values, certificate, whole.attained, whole.form)


def _pooled(adversary: Adversary, block: Block) -> Family | None:
    """The Wasserstein ball whose budget the blocks share, or None if they share nothing."""
    d = block.X.shape[1]
    with ONE_AT_A_TIME:
        if not any(c.pooled for c in trace(adversary, (d,), block.row_data)):
            return None
        ball = recognise(adversary, d, block.row_data)
    if not isinstance(ball, Family) or ball.kind != "wasserstein" or ball.units:
        raise SpecError(
            f"{adversary!r} pools a moment over all the rows, and on a Dask array only a plain "
            "Wasserstein ball of order 1 may do that. Use it alone, or audit on X.compute()."
        )
    return ball


def _doubt(adversary: Adversary, ball: Family, block: Block) -> str | None:
    with ONE_AT_A_TIME:
        return disagreement(adversary, ball, block.X, block.row_data)


def _examine(
    auditor: Auditor, adversary: Adversary, block: Block, start: int
) -> tuple[Finding, np.ndarray]:
    with ONE_AT_A_TIME, in_chunk(start):
        r = auditor.worst_case(adversary, block.X, block.y, block.row_data)
    price = float(r.multipliers[0]) if isinstance(adversary, Wasserstein) else np.nan
    return Finding.of(r, price), r.values


def _prove(auditor: Auditor, price: float, ball: Adversary, block: Block) -> tuple[float, float]:
    """The checker's bound on the Lagrangian in a ball, and the multiplier in it.

    A convex loss grows linearly with the radius, so its own multiplier is right at any radius. A
    probability levels off, and is bounded at the ``price`` at which the blocks shared the budget.
    """
    with ONE_AT_A_TIME:
        problem = auditor.problem(ball, block.X, block.y)
        if problem.loss.is_max_affine:
            r = evaluate(problem, auditor.options)
            return r.certificate.upper, float(r.multipliers[0])
        prices = {c: np.full((problem.n, 1, 1), price) for c in problem.moments}
        # A certificate caps a probability at one, which is no bound on its Lagrangian.
        with np.errstate(all="ignore"):
            duals = complete(problem, prices, auditor.options)
            bounds = [problem.mean(upper_bound(problem, dual).value).high for dual in duals]
        return float(np.fmin.reduce(bounds, initial=np.inf)), price


def _finding(examined: tuple[Finding, np.ndarray]) -> Finding:
    return examined[0]
