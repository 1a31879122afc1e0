"""Train a multiclass SVM against any adversary, through its compiled program.

The solver is given the adversary's side: the largest mass on wrong classes for which the loss no
longer depends on the model. The model is the multiplier of that balance.
"""

from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.certify.budget import NEGLIGIBLE_ATOM, RETRY_ACCURACY, ROW_GAP, SOLVER_ACCURACY
from advsvm.certify.certificate import Certificate, cause, judge
from advsvm.certify.checker import mean_bounds
from advsvm.errors import SolveError
from advsvm.reformulate.forms import positive
from advsvm.reformulate.planner import Compiled, compile_problem
from advsvm.solvers.backend import maximise, solver_name
from advsvm.solvers.diagnosis import refuse_empty
from advsvm.solvers.evaluation import conclude, evaluate
from advsvm.solvers.options import Options, checked
from advsvm.solvers.solution import Solution
from advsvm.spec.adversary import Adversary
from advsvm.spec.decisions import Decisions
from advsvm.spec.interval import Array
from advsvm.spec.losses import multiclass_hinge
from advsvm.spec.problem import Problem, pose

_SHORTER_STEPS = {"max_step_fraction": 0.8}
"""Where Clarabel stalls, they take it along another path."""

_FAR = 4
"""A column is centred if its mean is so many deviations from zero, as that fills in its zeros."""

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
) -> tuple[Array, Array, Certificate, str]:
    """Return the weights ``(K, d)``, the intercepts, the certificate and the form that was used."""
    options = checked(form, solver, tol)
    loss = multiclass_hinge(
        cp.Variable((n_classes, X.shape[1])), y, intercept=cp.Variable(n_classes)
    )
    problem = pose(loss, adversary, X, row_data, weights, names)
    clarabel = solver_name(solver) == cp.CLARABEL
    limit = {"max_iter": max_iter} if max_iter and clarabel else {}
    compiled = compile_problem(problem, form, tight=False)
    fits = [_fit(compiled, fit_intercept, options, SOLVER_ACCURACY, limit)]
    if not (fits[0] and fits[0].certificate.ok):
        refuse_empty(problem)
        compiled = compile_problem(problem, form) if compiled.program.relaxed else compiled
        settings = limit | (_SHORTER_STEPS if clarabel else {})
        fits.append(_fit(compiled, fit_intercept, options, RETRY_ACCURACY, settings))
    found = [fit for fit in fits if fit]
    if not found:
        raise SolveError(
            "The solver gave up on the training program. Try solver=None, another form, or "
            "standardised features."
        )
    best = min(found, key=lambda fit: (not fit.certificate.ok, fit.certificate.upper))
    return best.W, best.intercept, best.certificate, compiled.form


def _fit(
    compiled: Compiled, fit_intercept: bool, options: Options, accuracy: float, settings: dict
) -> _Fit | None:
    problem, program, tol = compiled.problem, compiled.program, options.tol
    (M, offset), basis = program.cost_map(), _standardised(compiled, fit_intercept)
    balance = sp.csr_array((M @ basis).T)
    cones = program.set.with_rows(balance, np.zeros(balance.shape[0]), "zero")
    solved = maximise(cones, offset, options.solver, options.accuracy(accuracy), **settings)
    if solved is None:
        return None
    z, (y, model) = solved[0], np.split(solved[1], [len(program.set.h)])
    # Where nothing limits the adversary, only a weight of exactly zero has a finite worst case.
    fitted = _with_model(problem, basis @ np.where(np.abs(model) > NEGLIGIBLE_ATOM * tol, model, 0))
    solution, value = Solution(compiled, fitted, z, y, tol), offset @ z / problem.n
    above = solution.bound_from_above(goal=value + ROW_GAP * tol * max(1, value) / 2)
    decisions = _models(problem, fit_intercept)
    upper = mean_bounds(fitted, above.bounds)[1]
    goal = upper - ROW_GAP * tol * max(1, abs(upper)) if upper < np.inf else -np.inf
    lower, residual = solution.bound_all_decisions(decisions, np.zeros(0), above, goal, basis)
    hint = _STOPPED_SHORT if lower > -np.inf else _UNBALANCED
    lower = max(lower, 0.0)  # the label's own piece is zero

    at_model = conclude(fitted, [above])[0]
    if not judge(lower, at_model.upper, residual, tol=tol).ok:
        again = evaluate(fitted, replace(options, form="auto")).certificate
        at_model = replace(again, upper=min(again.upper, at_model.upper))
    if at_model.upper == np.inf and at_model.lower == -np.inf:  # perhaps the problem was misread
        lower, residual = 0.0, 0.0
    hint = cause(at_model) or hint
    certificate = judge(min(lower, at_model.upper), at_model.upper, residual, tol=tol, hint=hint)
    return _Fit(fitted.loss.A.mid[0], fitted.loss.b.mid[0], certificate)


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


def _standardised(compiled: Compiled, fit_intercept: bool) -> sp.csr_array:
    """From a model for standardised features, with the first class at zero, to ``θ``."""
    problem, scaling = compiled.problem, compiled.program.scaling
    K, d, shares = problem.loss.count, problem.d, problem.shares

    def deviation(mean: Array) -> Array:
        size = positive(np.maximum(np.abs(scaling.centre - mean), scaling.step).max(axis=0))
        return size * np.sqrt(
            shares @ (((scaling.centre - mean) / size) ** 2 + (scaling.step / size) ** 2)
        )

    first = scaling.centre[0]
    mean = first + shares @ (scaling.centre - first)  # exact for a constant column
    mean = mean * (np.abs(mean) > _FAR * deviation(mean)) * fit_intercept
    unit = deviation(mean)
    scale = sp.diags_array(1 / positive(unit)).tocsr()[:, np.flatnonzero(unit)]
    others = sp.eye_array(K, K - 1, k=-1)
    slopes, offsets = sp.kron(others, scale), sp.kron(others, -sp.csr_array(mean[None]) @ scale)
    if not fit_intercept:
        return sp.vstack([slopes, offsets], "csr")
    return sp.block_array([[slopes, sp.csr_array((K * d, K - 1))], [offsets, others]], format="csr")
