"""Call Clarabel and HiGHS ourselves, since CVXPY cannot give them the callback that Ctrl-C needs.

`run_clarabel` and `run_highs` take what ``Problem.get_problem_data`` gives, which is to minimise
``x'Px / 2 + c'x`` with ``b - Ax`` in some cones. They return what CVXPY's own call would.
"""

from collections.abc import Mapping
from typing import Any

import clarabel
import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from advsvm.reformulate.sizes import Size
from advsvm.solvers.interrupts import interruption, run_cancellably
from advsvm.spec.cones import Cone, merge
from advsvm.spec.conic import ConicSet
from advsvm.spec.interval import Array

_FOR_CVXPY = ("accept_unknown", "use_quad_obj")  # options that no solver is meant to see


def size_of(data: Mapping[str, Any]) -> Size:
    """Of a program for Clarabel, whose LMIs follow the linear and second-order cones."""
    dims, lmis = data["dims"], []
    start = dims.zero + dims.nonneg + sum(dims.soc)
    for order in dims.psd:
        rows = start + np.arange(order * (order + 1) // 2)
        lmis.append(Cone("psd", rows[None]))
        start += len(rows)
    return Size.of(ConicSet(data["A"], data["b"], merge(lmis)))


def run_clarabel(data: Mapping[str, Any], options: Mapping[str, Any]) -> clarabel.DefaultSolution:
    dims, size = data["dims"], len(data["c"])
    cones = [
        clarabel.ZeroConeT(dims.zero),
        clarabel.NonnegativeConeT(dims.nonneg),
        *map(clarabel.SecondOrderConeT, dims.soc),
        *map(clarabel.PSDTriangleConeT, dims.psd),
        *[clarabel.ExponentialConeT()] * dims.exp,
        *map(clarabel.PowerConeT, dims.p3d),
        *(clarabel.GenPowerConeT(exponents, 1) for exponents in dims.pnd),
    ]
    P = sp.triu(data["P"], format="csc") if "P" in data else sp.csc_array((size, size))
    return _clarabel(P, data["c"], data["A"], data["b"], cones, options)


def run_clarabel_on_set(
    cones: ConicSet, cost: Array, squared: int, options: Mapping[str, Any]
) -> tuple[clarabel.DefaultSolution, Array]:
    """Its solution, and its dual point in the order of the set's rows.

    Our programs are conic already, and CVXPY would take longer over them than Clarabel does.
    """
    rows, kinds = zip(*map(_clarabel_cones, cones.cones))
    order = np.concatenate(rows)
    size, first = len(cost), len(cost) - squared
    starts = np.maximum(np.arange(size + 1) - first, 0)
    P = sp.csc_array((np.ones(squared), np.arange(first, size), starts), (size, size))
    A = cones.G[order].tocsc()
    A.data = -A.data
    found = _clarabel(P, -cost, A, cones.h[order], sum(kinds, []), options)
    y = np.zeros(len(order))
    y[order] = found.z
    return found, y


def _clarabel(
    P: sp.csc_array, c: Array, A: sp.csc_array, b: Array, cones: list, options: Mapping[str, Any]
) -> clarabel.DefaultSolution:
    settings = clarabel.DefaultSettings()
    for name, value in {"verbose": False, **options}.items():
        if name not in _FOR_CVXPY:
            setattr(settings, name, value)
    try:
        solver = clarabel.DefaultSolver(P, c, A, b, cones, settings)
        with interruption() as interrupted:
            if interrupted:
                solver.set_termination_callback(interrupted)
            return solver.solve()
    except BaseException as error:
        # This is how Clarabel reports a failed eigensolve. The class cannot be imported.
        if type(error).__name__ == "PanicException":
            raise cp.SolverError(str(error)) from error
        raise


def _clarabel_cones(cone: Cone) -> tuple[Array, list]:
    """The rows in Clarabel's order, which for a matrix is column by column, and its cones."""
    count, size = cone.rows.shape
    if cone.kind in ("zero", "nonneg"):
        return cone.rows.ravel(), [
            (clarabel.ZeroConeT if cone.kind == "zero" else clarabel.NonnegativeConeT)(count)
        ]
    if cone.kind == "psd":
        by_column = np.lexsort(np.triu_indices(cone.order))
        return cone.rows[:, by_column].ravel(), [clarabel.PSDTriangleConeT(cone.order)] * count
    if cone.kind == "soc":
        return cone.rows.ravel(), [clarabel.SecondOrderConeT(size)] * count
    one = clarabel.ExponentialConeT() if cone.kind == "exp" else clarabel.PowerConeT(cone.alpha)
    return cone.rows.ravel(), [one] * count


def run_highs(data: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, object]:
    """For a linear program without integers."""
    import highspy

    highs: Any = highspy.Highs()  # whose stubs are incomplete
    flat = {**options, **options.get("highs_options", {})}
    flat.pop("highs_options", None)
    for name, value in {"log_to_console": flat.pop("verbose", False), **flat}.items():
        if highs.setOptionValue(name, value) == highspy.HighsStatus.kError:
            raise ValueError("no such option, or a value outside its range")

    A, b, c = sp.csr_array(data["A"]), data["b"], data["c"]
    lower, upper = data.get("lower_bounds"), data.get("upper_bounds")
    free = np.full(len(c), np.inf)
    highs.addVars(len(c), -free if lower is None else lower, free if upper is None else upper)
    highs.changeColsCost(len(c), np.arange(len(c)), c)
    least = np.where(np.arange(len(b)) < data["dims"].zero, b, -np.inf)
    highs.addRows(len(b), least, b, A.nnz, A.indptr, A.indices, A.data)

    highs.HandleUserInterrupt = True
    run_cancellably(highs.run, highs.cancelSolve)
    status = highs.getModelStatus().name
    return {
        "solution": highs.getSolution(),
        "info": highs.getInfo(),
        "model_status": status,
        "run_time": highs.getRunTime(),
        "dual_ray": highs.getDualRay() if status == "kInfeasible" else None,
    }
