"""The adversaries, results and models that each release pickled still open, and still work."""

import pickle
import pickletools

import numpy as np
import pytest
from estimators.stored_objects import STORED
from sklearn.base import clone

import advsvm as adv

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

# The worst mean of |3 z0 + 4 z1| from z = 0. The slope's norms are 4, 5 and 7.
KNOWN = {
    "MeanNorm": 0.5 * 5,
    "MeanNorm, p=1": 0.5 * 4,
    "MeanSquare": 2 * 5,
    "Covariance": 6,
    "Wasserstein": 0.5 * 5,
    "Wasserstein, p=inf": 0.5 * 7,
    "Ball": 2 * 5,
    "Ball, p=inf": 2 * 7,
    "Box": 2 * 7,
    "Box of arrays": 3 + 8,
    "two": 5,
    "three": 0.25 * 5,
}
WORST_CASES = [
    "point", "rows", "rows, compiled", "rows, pooled", "probability", "not attained", "audit",
]  # fmt: skip
RESULTS = [
    *WORST_CASES, "uncertified", "certificate", "distribution", "KKT", "KKT, failed", "dual",
    "dual, failed", "consensus", "consensus, unfinished", "game", "game, diverged",
]  # fmt: skip
MODELS = [
    "classical", "classical, kernel", "classical, dual", "kernel", "kernel, poly", "warm",
    "reduced", "cone", "lmi", "logistic",
]  # fmt: skip


@pytest.fixture(params=["0.1.0"])
def load(request):
    return lambda part: pickle.loads((STORED / f"{request.param}-{part}.pickle").read_bytes())


def assert_holds(value, recorded):
    """Every attribute that was recorded is still there, to the last bit."""
    if isinstance(recorded, dict):
        for name, part in recorded.items():
            assert_holds(value[name] if isinstance(value, dict) else getattr(value, name), part)
    elif isinstance(recorded, list):
        for part, recorded_part in zip(value, recorded, strict=True):
            assert_holds(part, recorded_part)
    else:
        np.testing.assert_array_equal(value, recorded)


def test_every_stored_object_is_tested(load):
    assert set(load("adversaries")) == {*KNOWN, "MeanNorm, auto"}
    assert (set(load("results")), set(load("models"))) == (set(RESULTS), set(MODELS))


@pytest.mark.parametrize("part", ["adversaries", "losses", "results", "models"])
def test_a_file_holds_no_code_and_no_path(part):
    for path in STORED.glob(f"*-{part}.pickle"):
        arguments = [argument for _, argument, _ in pickletools.genops(path.read_bytes())]
        assert arguments[0] == 4  # the protocol
        assert not [a for a in arguments if isinstance(a, str) and ("/" in a or "\\" in a)]
        assert b"cloudpickle" not in path.read_bytes()


@pytest.mark.parametrize("name", KNOWN)
def test_an_adversary_gives_its_known_worst_case(load, name):
    adversary = load("adversaries")[name]
    result = adv.worst_case(adv.MaxAffine([[3, 4], [-3, -4]], [0, 0]), adversary, np.zeros(2))
    assert result.certificate.ok
    assert result.value == pytest.approx(KNOWN[name], rel=2e-6)
    assert repr(pickle.loads(pickle.dumps(adversary))) == repr(adversary)


@pytest.mark.parametrize(("name", "at_zero"), [("pieces", 1), ("hinge", 1.5), ("hinge of rows", 1)])
def test_a_loss_rises_by_its_slope(load, name, at_zero):
    for loss in (load("losses")[name], pickle.loads(pickle.dumps(load("losses")[name]))):
        assert loss(np.zeros((2, 2))) == pytest.approx(at_zero)
        result = adv.worst_case(loss, adv.Ball(2), np.zeros((2, 2)))
        assert result.value == pytest.approx(at_zero + 2 * 5, rel=2e-6)


def test_an_adversary_with_an_automatic_sigma_trains(load, overlap):
    stored, new = load("adversaries")["MeanNorm, auto"], adv.MeanNorm("auto")
    assert repr(stored) == repr(new)
    first, second = (adv.RobustSVC(adversary).fit(*overlap) for adversary in (stored, new))
    np.testing.assert_allclose(first.coef_, second.coef_)


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_keeps_its_numbers_and_prints(load, name):
    result, recorded = load("results")[name]
    for copy in (result, pickle.loads(pickle.dumps(result))):
        assert_holds(copy, recorded)
        assert len(repr(copy).splitlines()) > 1
        assert copy._repr_html_().startswith("<table>")
        assert ("NOT" in repr(copy)) == name.endswith(("uncertified", "failed", "unfinished"))


@pytest.mark.parametrize("name", WORST_CASES)
def test_a_worst_cases_distributions_still_work(load, name):
    result, _ = load("results")[name]
    assert result.certificate.ok and abs(result.certificate.gap) < 1e-5
    for distribution in result.distributions:
        mean = distribution.weights @ distribution.points
        assert distribution.expect(lambda z: z) == pytest.approx(mean)
        assert distribution.sample(3, 0).shape == (3, len(mean))
        assert "Distribution" in repr(distribution)


def test_results_hold_their_known_values(load):
    results = {name: result for name, (result, _) in load("results").items()}
    assert results["point"].distribution.expect(lambda z: max(1 - z[0], 0)) == pytest.approx(1.5)
    assert results["probability"].value == pytest.approx(0.2, abs=1e-6)
    assert results["uncertified"].value == np.inf
    assert not results["not attained"].attained
    assert results["dual"].upper == pytest.approx(10)
    assert results["consensus"].theta == pytest.approx(2, abs=1e-5)
    assert results["game, diverged"].diverged


@pytest.mark.parametrize("name", MODELS)
def test_a_model_predicts_clones_and_refits(load, name):
    model, X, y, scores, fitted = load("models")[name]
    assert_holds(model, fitted)
    np.testing.assert_allclose(model.decision_function(X), scores, atol=1e-9)
    assert model.score(X, y) > 0.6
    assert type(model).__name__ in repr(model) and type(model).__name__ in model._repr_html_()
    before = model.certificate_
    for again in (clone(model), model):
        after = again.fit(X, y).certificate_
        assert after.ok
        slack = 1e-6 * max(1, abs(after.upper))
        assert max(before.lower, after.lower) <= min(before.upper, after.upper) + slack
