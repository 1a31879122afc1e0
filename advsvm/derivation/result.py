"""What `derive` returns."""

from functools import cached_property

import cvxpy as cp

from advsvm.derivation.document import as_latex, as_markdown, as_text
from advsvm.derivation.dual import dual_of
from advsvm.derivation.narrative import sections
from advsvm.derivation.plan import Plan
from advsvm.derivation.primal import primal_of
from advsvm.derivation.programs import Model
from advsvm.derivation.verdict import reasons


class Derivation:
    """The argument from an adversary's problem to a finite dual and primal.

    ``str()`` is plain text, and Jupyter typesets it. The programs are built from the very formulas
    that are shown, when they are first asked for.

    Attributes
    ----------
    exact : bool
        Whether the programs are known to have the value of the worst case, given strict
        feasibility. If not, they bound it from above.

    Examples
    --------
    >>> import cvxpy as cp
    >>> import advsvm as adv
    >>> derivation = adv.derive(lambda z: cp.pos(1 - z), adv.MeanSquare(3), 0)
    >>> sorted(derivation.dual.var_dict), derivation.exact
    (['alpha', 'beta', 'gamma'], True)
    """

    def __init__(self, plan: Plan) -> None:
        self._count = len(plan.statement.problem.constraints)
        self._dual, self._primal = dual_of(plan), primal_of(plan)
        cells = [(block.cell, block.lift) for block in plan.blocks]
        found = reasons(plan.statement, plan.relaxed, cells)
        self.exact = all(reason.exact for reason in found)
        self._sections = sections(plan, self._dual, self._primal, found)
        self._model = Model()

    @cached_property
    def primal(self) -> cp.Problem:
        """The adversary's finite maximum, in the user's units."""
        return Model().problem(self._primal)

    @cached_property
    def dual(self) -> cp.Problem:
        """The finite minimum, in the user's units. Solving it sets any variables in the loss."""
        return self._model.problem(self._dual.program)

    @property
    def multipliers(self) -> list[cp.Expression | None]:
        """The dual's variable for each constraint, laid out and signed as ``r.multipliers``.

        A constraint without ``E`` has None. The matrices of several rows are stacked.
        """
        each = [self._dual.multipliers.get(number) for number in range(1, self._count + 1)]
        return [self._model.variable(one.symbols[0]) if one else None for one in each]

    def latex(self) -> str:
        """The body of a LaTeX document that loads ``amsmath`` and ``amssymb``."""
        return as_latex(self._sections)

    def __repr__(self) -> str:
        return as_text(self._sections)

    def _repr_markdown_(self) -> str:
        return as_markdown(self._sections)

    def _repr_latex_(self) -> str:
        return self.latex()
