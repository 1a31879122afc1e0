"""Run very large inputs under a cap on the address space, and print the outcomes as JSON."""

import json
import resource

import cvxpy as cp
import numpy as np

import advsvm as adv
from advsvm.errors import TooLarge
from advsvm.memory import memory_limit

CAP = 4 * 10**9
RANDOM = np.random.default_rng(0)
BOX = adv.Box(-3, 3)
SQUARE = adv.MeanSquare(1)


def pieces(count, d):
    return adv.MaxAffine(RANDOM.normal(size=(count, d)), RANDOM.normal(size=count))


def rows(n, d):
    return RANDOM.uniform(-1, 1, size=(n, d))


def training(n, classes, d):
    return adv.multiclass_hinge(cp.Variable((classes, d)), np.arange(n) % classes)


def fit(adversary, n, classes, d, **options):
    return adv.RobustSVC(adversary, **options).fit(rows(n, d), np.arange(n) % classes)


def covariance(d):
    return pieces(3, d), adv.Covariance(np.eye(d)) & BOX, np.zeros(d)


def largest_eigenvalue(order):
    return cp.Problem(cp.Minimize(cp.lambda_max(cp.Variable((order, order), symmetric=True))))


CASES = {
    "covariance": lambda: adv.worst_case(*covariance(120)),
    "its programs": lambda: adv.compile(*covariance(120)).solve(),
    "cvxopt": lambda: adv.worst_case(*covariance(120), solver="CVXOPT"),
    "lmi": lambda: adv.worst_case(pieces(3, 50_000), SQUARE, np.zeros(50_000), form="lmi"),
    "pooled": lambda: adv.worst_case(pieces(30_000, 2), adv.Wasserstein(1), rows(30_000, 2)),
    "classes": lambda: adv.compile(training(3000, 3000, 10), adv.MeanNorm(1), rows(3000, 10)),
    "term": lambda: adv.sup_expectation(training(3000, 5, 100), SQUARE & BOX, rows(3000, 100)),
    "fit": lambda: fit(SQUARE & BOX, 1000, 10, 100, form="cone"),
    "fit a covariance": lambda: fit(adv.Covariance(np.eye(30)) & BOX, 500, 3, 30),
    "kernel": lambda: fit(SQUARE, 10_000, 2, 2, kernel="rbf"),
    "derive": lambda: adv.derive(pieces(50, 2), SQUARE & BOX, rows(5000, 2)).dual,
    "solve": lambda: adv.solve(largest_eigenvalue(120)),
    "unforeseen": lambda: adv.worst_case(cp.sum, SQUARE, np.broadcast_to(0.0, (10**7, 100))),
}


def outcome(case):
    try:
        case()
    except TooLarge as error:
        return str(error)
    return "It was not refused."


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (CAP, resource.getrlimit(resource.RLIMIT_AS)[1]))
    outcomes = {name: outcome(case) for name, case in CASES.items()}
    answer = adv.worst_case(pieces(30_000, 2), SQUARE, np.zeros(2))
    print(json.dumps({"refusals": outcomes, "ok": answer.certificate.ok, "limit": memory_limit()}))
