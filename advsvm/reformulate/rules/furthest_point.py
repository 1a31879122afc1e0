"""With a support and no moments, the worst case is ``max_k s_k + h(a_k)``.

Here ``s`` are the pieces at ``x``, ``a`` their slopes, and ``h`` the support function of the moves:
``r ‖a‖_q`` for a ball, and ``high·a₊ - low·a₋`` for intervals. All mass goes to one point.

Accepts a ball in any units, or finite intervals. Emits the answer. Exact.
"""

import numpy as np

from advsvm.certify.candidate import Atoms, Candidate
from advsvm.reformulate.families import FamilyRule
from advsvm.reformulate.rule import Formula
from advsvm.reformulate.supports import support_of
from advsvm.spec.problem import Problem


class FurthestPoint(FamilyRule):
    def refusal(self) -> str | None:
        if self.whole.loss.is_max_affine and not self.whole.moments and support_of(self.spec):
            return None
        return "a maximum of affine pieces in a ball or in finite intervals"

    def apply(self, problem: Problem) -> Formula:
        return Formula(lambda tol: self._answer(problem))

    def _answer(self, problem: Problem) -> Candidate:
        spec, X = self.spec_on(problem), problem.X
        if (support := support_of(spec)) is None:  # these rows alone may read as something else
            return Candidate()
        groups = spec.groups(problem)
        slopes = groups.slopes(problem)
        best = np.argmax(problem.loss.heights(X) + groups.on_rows(support.rise(slopes)), axis=1)
        points = support.points(X, support.furthest(slopes[groups.of_row, best]))
        return Candidate(Atoms.at(points, best), support.dual(X, slopes, groups.shared))
