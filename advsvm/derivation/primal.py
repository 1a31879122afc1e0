"""The adversary's problem in the moments of each piece and cell: the finite primal."""

from advsvm.derivation import algebra as al
from advsvm.derivation.expression import Expr
from advsvm.derivation.lift import Unknowns
from advsvm.derivation.linearity import mapped
from advsvm.derivation.perspectives import domain, perspective
from advsvm.derivation.plan import Block, Plan
from advsvm.derivation.programs import Program
from advsvm.derivation.relations import relate, slack
from advsvm.derivation.statement import Statement, mean_over_rows


class _Integrals:
    """Integrals over one cell. They collect the ``domains`` of the functions that they meet."""

    def __init__(self, block: Block, statement: Statement) -> None:
        self.cell, self.lift, self.domains = block.cell, block.lift, list[Expr]()
        self._indices = statement.loss.indices + block.cell.indices

    def __call__(self, expr: Expr) -> Expr:
        return mapped(expr, self._of_base, self.lift.mass)

    def _of_base(self, base: Expr) -> Expr:
        if base.symbol or self.lift.keeps(base):
            return self.lift.integral(base)
        args = [self(arg) for arg in base.args]
        self.domains += domain(base, args)
        return perspective(base, args, self.lift.mass)

    def summed(self, expr: Expr) -> Expr:
        """Over the pieces, and over a family of cells."""
        for index in reversed(self._indices):
            expr = al.summed(index, expr)
        return expr

    def condition(self, c: Expr) -> Expr:
        if c.kind in ("<<", ">>"):
            return relate(self(slack(c)), ">>")
        relation = ">=" if c.kind == ">" else c.kind
        return self.lift.localised(c) or relate(self(c.args[0]), relation, self(c.args[1]))


def primal_of(plan: Plan) -> Program:
    statement, notation = plan.statement, plan.statement.notation
    cells = [_Integrals(block, statement) for block in plan.blocks]

    gains, balance = [], []
    for integral in cells:
        values = [integral(part.expr) for part in integral.cell.features]
        pairs = list(zip(statement.loss.terms, values))
        gains.append(integral.summed(al.add(*(al.dot(t.fixed, value) for t, value in pairs))))
        slopes = [_applied(t.gradient, value) for t, value in pairs if t.gradient]
        balance.append(integral.summed(al.add(*slopes)))
    objective = mean_over_rows(al.add(*gains), notation)

    constraints = [relate(al.add(*(one.summed(one.lift.mass) for one in cells)), "==", al.ONE)]
    means = {}
    for mean in cells[0].cell.integrands:
        total = al.add(*(one.summed(one(one.cell.integrands[mean].expr)) for one in cells))
        means[mean] = mean_over_rows(total, notation) if mean.op.setting else total
    for moment in plan.moments:
        left, right = (al.substituted(side, means) for side in (moment.left, moment.right))
        constraints.append(relate(left, moment.relation, right))

    if decisions := statement.loss.decisions:
        # The least of an affine function of θ is finite only if the limits cancel its slope.
        slope, support = mean_over_rows(al.add(*balance), notation), None
        if decisions.limits:
            matrix, least = decisions.limits
            prices = Unknowns(notation, ())("limit prices", "omega chi", least.shape)
            objective = al.add(objective, al.dot(least, prices))
            support = _applied(matrix, prices)
            constraints.append(relate(prices, ">="))
        constraints.append(relate(slope, "==", support))

    for integral in cells:
        conditions = (*integral.cell.conditions, *integral.cell.implied)
        constraints += integral.lift.moment_constraints()
        constraints += [integral.condition(c) for c in conditions]
        constraints += integral.domains
    return Program(True, objective, tuple(dict.fromkeys(constraints)))


def _applied(matrix: Expr, vector: Expr) -> Expr:
    """A matrix, which may have one row or one column, times a vector or a scalar."""
    if not vector.shape:
        return al.times(vector, matrix)
    return al.matmul(matrix, vector) if len(matrix.shape) == 2 else al.dot(matrix, vector)
