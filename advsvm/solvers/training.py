"""Train a multiclass SVM against any adversary, through its compiled program.

The solver is given the adversary's side: the largest mass on wrong classes for which the loss no
longer depends on the model. The model is the multiplier of that balance.

A ridge penalty is ``‖R v‖² / 2`` in the model ``v``, which is the largest ``u·R v - ‖u‖² / 2``. So
the adversary may then leave a slope of ``-Rᵀ u`` in the model, and pays ``‖u‖² / 2`` for it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import NEGLIGIBLE_ATOM, RETRY_ACCURACY, ROW_GAP, SOLVER_ACCURACY
from advsvm.certify.certificate import Certificate, cause, judge
from advsvm.certify.checker import mean_bounds
from advsvm.certify.ridge import Ridge
from advsvm.errors import SolveError, SpecError
from advsvm.reformulate.forms import positive
from advsvm.reformulate.planner import Compiled, compile_problem
from advsvm.solvers.backend import maximise
from advsvm.solvers.diagnosis import refuse_empty
from advsvm.solvers.evaluation import conclude, evaluate
from advsvm.solvers.options import Options, SolverOptions, checked
from advsvm.solvers.solution import Solution
from advsvm.spec.adversary import Adversary
from advsvm.spec.arrays import as_floats
from advsvm.spec.conic import ConicSet
from advsvm.spec.decisions import Decisions
from advsvm.spec.interval import Array
from advsvm.spec.labels import Labels
from advsvm.spec.losses import multiclass_hinge
from advsvm.spec.problem import Problem, pose

_SHORTER_STEPS = {"max_step_fraction": 0.8}
"""Where Clarabel stalls, they take it along another path."""

_FAR = 4
"""A column is centred if its mean is so many deviations from zero, as that fills in its zeros."""

_FAINT = 1e-5
"""Under a ridge of more curvature, a solver's error of 1e-6 in a slope costs less than 1e-7."""

_STOPPED_SHORT = (
    "The solver stopped short. Standardise the features and clip outliers, or try another form, or "
    "a larger max_iter or tol."
)
_UNBALANCED = (
    "No distribution was found that balances the classes to rounding, so there is no lower bound. "
    "Standardise the features and clip outliers, give noise to any feature that separates a class, "
    "or raise max_iter."
)


@dataclass(frozen=True)
class _Fit:
    """Weights ``(K, d)`` and intercepts ``(K,)``, as they will be stored, and their certificate."""

    W: Array
    intercept: Array
    certificate: Certificate


def train_compiled(
    adversary: Adversary,
    X: Array,
    y: Array,
    n_classes: int,
    *,
    weights: Array | None = None,
    row_data: Array | None = None,
    fit_intercept: bool = True,
    form: str = "auto",
    solver: str | None = None,
    tol: float = 1e-6,
    max_iter: int | None = None,
    names: Array | None = None,
    alpha: float = 0.0,
    labels: Labels | None = None,
    solver_options: SolverOptions = None,
) -> tuple[Array, Array, Certificate, str]:
    """Return the weights ``(K, d)``, the intercepts, the certificate and the form that was used.

    The objective is the mean worst-case hinge, plus ``alpha / 2`` times the sum of the squares of
    the weights, or for two classes of ``W[1] - W[0]``. The intercepts are not penalised.
    """
    options = checked(form, solver, tol, solver_options, max_iter)
    if as_floats(alpha, "alpha").ndim or alpha < 0:
        raise SpecError(f"alpha must be a number that is at least 0, but it is {alpha!r}.")
    ridge = Ridge(float(alpha), n_classes, X.shape[1]) if alpha else None
    loss = multiclass_hinge(
        cp.Variable((n_classes, X.shape[1])), y, intercept=cp.Variable(n_classes)
    )
    problem = pose(loss, adversary, X, row_data, weights, names, labels)
    compiled = compile_problem(problem, form, tight=False, use=options.solver.traits.footprint)
    basis = _standardised(compiled, fit_intercept, ridge, ridge is not None)
    fits = [_fit(compiled, basis, fit_intercept, ridge, options, SOLVER_ACCURACY, {})]
    if not (options.solver.stopped or (fits[0] and fits[0].certificate.ok)):
        refuse_empty(problem)
        compiled = compile_problem(problem, form) if compiled.program.relaxed else compiled
        # A basis that mixes columns cannot give one of them a weight of exactly zero.
        basis = _standardised(compiled, fit_intercept, ridge, False)
        fits.append(
            _fit(compiled, basis, fit_intercept, ridge, options, RETRY_ACCURACY, _SHORTER_STEPS)
        )
    found = [fit for fit in fits if fit]
    if not found:
        raise SolveError(
            options.solver.stopped
            or "The solver gave up on the training program. Try solver=None, another form, or "
            "standardised features."
        )
    best = min(found, key=lambda fit: (not fit.certificate.ok, fit.certificate.upper))
    return best.W, best.intercept, options.solver.explain(best.certificate), compiled.form


def _fit(
    compiled: Compiled,
    basis: sp.csr_array,
    fit_intercept: bool,
    ridge: Ridge | None,
    options: Options,
    accuracy: float,
    for_clarabel: dict[str, float],
) -> _Fit | None:
    problem, program, tol = compiled.problem, compiled.program, options.tol
    M, offset = program.cost_map()
    R = _ridge_factor(ridge, basis, problem.n)
    cones, cost = _balanced(program.set, M @ basis, R), np.r_[offset, np.zeros(R.shape[0])]
    solved = maximise(
        cones, cost, options.solver, options.accuracy(accuracy), R.shape[0], **for_clarabel
    )
    if solved is None:
        return None
    z, u = np.split(solved[0], [len(offset)])
    y, model = np.split(solved[1], [len(program.set.h)])
    # Where nothing limits the adversary, only a weight of exactly zero has a finite worst case.
    fitted = _with_model(problem, basis @ np.where(np.abs(model) > NEGLIGIBLE_ATOM * tol, model, 0))
    W, intercept = fitted.loss.A.mid[0], fitted.loss.b.mid[0]

    def penalised(upper: float) -> float:
        return ridge.added_to(upper, W) if ridge else upper

    solution = Solution(compiled, fitted, z, y, tol)
    hinge = (offset @ z - u @ u) / problem.n
    above = solution.bound_from_above(goal=hinge + ROW_GAP * tol * max(1, hinge) / 2)
    decisions = _models(problem, fit_intercept)
    upper = penalised(mean_bounds(fitted, above.bounds)[1])
    goal = upper - ROW_GAP * tol * max(1, abs(upper)) if upper < np.inf else -np.inf
    target, (lower, residual) = -R.T @ u / problem.n, (-np.inf, 0.0)
    for exact in _to_balance(R, problem.n):
        found = solution.bound_all_decisions(
            decisions, np.zeros(0), above, goal, basis[:, exact], target[exact], ridge
        )
        lower, residual = max((lower, residual), found)
        if lower >= goal:
            break
    hint = _STOPPED_SHORT if lower > -np.inf else _UNBALANCED
    lower = max(lower, 0.0)  # the label's own piece is zero

    at_model = conclude(fitted, [above])[0]
    certified = judge(lower, penalised(at_model.upper), residual, tol=tol).ok
    if not certified and not (options.solver.stopped and np.isfinite(at_model.upper)):
        again = evaluate(fitted, replace(options, form="auto")).certificate
        at_model = replace(again, upper=min(again.upper, at_model.upper))
    if at_model.upper == np.inf and at_model.lower == -np.inf:  # perhaps the problem was misread
        lower, residual = 0.0, 0.0
    upper, hint = penalised(at_model.upper), cause(at_model) or hint
    return _Fit(W, intercept, judge(min(lower, upper), upper, residual, tol=tol, hint=hint))


def _ridge_factor(ridge: Ridge | None, basis: sp.csr_array, n: int) -> sp.csr_array:
    """``R``, for an objective that is ``n`` times the mean. With no ridge it has no rows."""
    if ridge is None:
        return sp.csr_array((0, basis.shape[1]))
    K, d = ridge.n_classes, ridge.d
    # Centring over the classes changes no hinge, and gives the least penalty.
    coefficients = np.array([[-1.0, 1.0]]) if K == 2 else np.eye(K) - 1 / K
    of_model = sp.kron(coefficients, sp.eye_array(d), "csr") @ basis[: K * d]
    return sp.csr_array(np.sqrt(n * ridge.alpha) * of_model)


def _balanced(cones: ConicSet, slopes: sp.csr_array, R: sp.csr_array) -> ConicSet:
    """The pairs ``(z, u)`` with ``z`` in the set and ``slopesᵀ z + Rᵀ u == 0``."""
    unused = sp.csr_array((len(cones.h), R.shape[0]))
    wider = replace(cones, G=sp.hstack([cones.G, unused], "csr"))
    balance = sp.csr_array(sp.vstack([slopes, R], "csr").T)
    return wider.with_rows(balance, np.zeros(balance.shape[0]), "zero")


def _to_balance(R: sp.csr_array, n: int) -> Iterator[Array]:
    """The entries of the model to balance: those with a faint ridge, then all, then intercepts.

    Each that is left out makes the repair easier, and costs the square of the error in its slope,
    over twice the ridge's curvature. Without a ridge there is no curvature, and one choice.
    """
    curvature = R.multiply(R).sum(axis=0) / n
    limits = (_FAINT, np.inf, 0.0)
    for entries in dict.fromkeys(tuple(np.flatnonzero(curvature <= limit)) for limit in limits):
        yield np.array(entries, int)


def _with_model(problem: Problem, theta: Array) -> Problem:
    """The problem for these coefficients, centred over the classes, which changes no hinge."""
    loss = problem.loss.at(theta)
    centred = (part - part.mean(axis=0) for part in (loss.A.mid[0], loss.b.mid[0]))
    return problem.with_loss(loss.at(np.concatenate([part.ravel() for part in centred])))


def _models(problem: Problem, fit_intercept: bool) -> Decisions:
    """All models. A hinge sees only differences, so the first class may be held at zero."""
    K, d = problem.loss.count, problem.d
    free = np.r_[np.arange(d, K * d), K * d + np.arange(1, K if fit_intercept else 0)]
    return Decisions.free(sp.eye_array(K * (d + 1), format="csr")[:, free])


def _standardised(
    compiled: Compiled, fit_intercept: bool, ridge: Ridge | None, mix: bool
) -> sp.csr_array:
    """From a model for standardised features, with the first class at zero, to ``θ``.

    A feature's unit is at least ``√alpha``, so that the ridge's curvature is at most one. With
    ``mix``, a column may stand in for a missing intercept in centring the others.
    """
    problem, scaling = compiled.problem, compiled.program.scaling
    K, d, shares = problem.loss.count, problem.d, problem.shares

    def deviation(mean: Array) -> Array:
        size = positive(np.maximum(np.abs(scaling.centre - mean), scaling.step).max(axis=0))
        return size * np.sqrt(
            shares @ (((scaling.centre - mean) / size) ** 2 + (scaling.step / size) ** 2)
        )

    first = scaling.centre[0]
    mean = first + shares @ (scaling.centre - first)  # exact for a constant column
    far = mean * (np.abs(mean) > _FAR * deviation(mean))
    mean = far * fit_intercept
    unit = deviation(mean)
    varies = np.flatnonzero(unit)
    least = np.sqrt(ridge.alpha) if ridge else 0.0
    scale = sp.diags_array(1 / positive(np.maximum(unit, least)))
    if mix and not fit_intercept and np.count_nonzero(far) > 1:
        scale = _centred_by_a_column(far, np.maximum(deviation(far), least))
    scale = scale.tocsr()[:, varies]
    others = sp.eye_array(K, K - 1, k=-1)
    slopes, offsets = sp.kron(others, scale), sp.kron(others, -sp.csr_array(mean[None]) @ scale)
    if not fit_intercept:
        return sp.vstack([slopes, offsets], "csr")
    return sp.block_array([[slopes, sp.csr_array((K * d, K - 1))], [offsets, others]], format="csr")


def _centred_by_a_column(mean: Array, unit: Array) -> sp.sparray:
    """From weights on centred features to weights on the features, where there is no intercept.

    Columns that lie far from zero are nearly parallel. The one whose ``mean`` is the most of its
    ``unit`` is nearly constant, so a multiple of it is taken from each of the others.
    """
    d, pivot = len(mean), np.argmax(np.abs(mean) / unit)
    is_pivot = np.arange(d) == pivot
    multiples = np.where(is_pivot, 0, mean / mean[pivot])
    taken = sp.csr_array(is_pivot[:, None]) @ sp.csr_array(multiples[None])
    unit = np.where(is_pivot, np.hypot(mean, unit), unit)
    return (sp.eye_array(d) - taken) @ sp.diags_array(1 / unit)
