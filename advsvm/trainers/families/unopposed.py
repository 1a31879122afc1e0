"""An adversary with no budget leaves the plain loss."""

import numpy as np

from advsvm.spec.family import Family
from advsvm.trainers.cancelling import Cancelling
from advsvm.trainers.objective import Setting
from advsvm.trainers.point import Point


class Unopposed(Cancelling[None]):
    @classmethod
    def accepts(cls, setting: Setting, family: Family) -> bool:
        return family.limits is None and setting.frame.sigma == 0

    def reply(self, V: np.ndarray) -> Point[None]:
        return self.pass_over_rows(V, self.plain_loss(), None)
