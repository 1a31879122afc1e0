import pytest

from advsvm.trainers import train


@pytest.fixture
def objectives(monkeypatch):
    """Those that fits have chosen."""
    chosen, choose = [], train.objective_for

    def noted(*args):
        chosen.append(choose(*args))
        return chosen[-1]

    monkeypatch.setattr(train, "objective_for", noted)
    return chosen
