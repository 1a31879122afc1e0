"""Tables as users hold them give what clean arrays give, or a message that names the cause."""

import copy
import pickle
from decimal import Decimal
from fractions import Fraction
from functools import partial

import cvxpy as cp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import advsvm as adv
from advsvm import Adversary, E, SpecError, outer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES, SHUFFLED = ["age", "income", "debt"], ["debt", "age", "income"]  # not its own inverse
X = pd.DataFrame([[1.0, 2, 3], [0, 1, 5], [2, 2, 1]], ["p", "q", "r"], NAMES)
POINT = X.loc["q"]
S = pd.DataFrame([[1.0, 0.3, 0], [0.3, 2, -1], [0, -1, 9]], NAMES, NAMES)
W = pd.Series([1.0, -2, 0.5], NAMES)
LOSS = adv.hinge(W.to_numpy(), 1)
LIBRARIES = {
    "pandas": lambda frame: frame.reset_index(drop=True),
    "polars": lambda frame: pl.DataFrame(frame.to_dict("list")),
    "pyarrow": lambda frame: pa.table(frame.to_dict("list")),
}


def scarf(mean, variance):
    """The largest E max(0, t) for a t with this mean and variance."""
    return (mean + np.sqrt(mean**2 + variance)) / 2


def value(*args, **options):
    return adv.worst_case(*args, **options).value


def covariance(xbar, x, S):
    return [E(xbar) == x, E(outer(xbar - x)) << S]


TRUTH = scarf(1 - X @ W, W @ S @ W)


@pytest.mark.parametrize("down", [NAMES, SHUFFLED, SHUFFLED[::-1]])
@pytest.mark.parametrize("declare", [adv.Covariance, lambda S: Adversary(covariance, S=S)])
def test_a_covariance_is_matched_by_label(declare, down):
    given = S.loc[down, SHUFFLED]
    before = given.copy()
    assert value(LOSS, declare(given), X) == pytest.approx(TRUTH.mean())
    assert value(LOSS, declare(given), POINT) == pytest.approx(TRUTH["q"])
    assert given.equals(before)


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_a_covariance_with_labels_on_its_columns_only(library):
    given, rows = library(S.loc[SHUFFLED, SHUFFLED]), library(X)
    assert value(LOSS, adv.Covariance(given), rows) == pytest.approx(TRUTH.mean())
    with pytest.warns(UserWarning, match="labels on one axis only"):
        assert value(LOSS, Adversary(covariance, S=given), rows) == pytest.approx(TRUTH.mean())


def test_every_entry_point_matches():
    adversary, truth = adv.Covariance(S.loc[SHUFFLED, SHUFFLED]), TRUTH["q"]
    assert adv.compile(LOSS, adversary, POINT).solve().upper == pytest.approx(truth)
    risk = adv.sup_expectation(LOSS, adversary, POINT)
    assert adv.solve(cp.Problem(cp.Minimize(risk))).upper == pytest.approx(truth, rel=1e-5)
    derivation = adv.derive(LOSS, adversary, POINT)
    assert derivation.dual.solve("CLARABEL") == pytest.approx(truth, rel=1e-5)
    assert str(derivation) == str(adv.derive(LOSS, adv.Covariance(S.to_numpy()), POINT.to_numpy()))
    least = adv.best_case(lambda z: -cp.square(z["debt"]), adversary, POINT)
    assert least.value == pytest.approx(-(25 + 9)) and list(least.to_frame()) == ["mass", *NAMES]
    limit = cp.Variable()
    safe = adv.chance(
        lambda z, row_data: [z["debt"] <= limit + row_data["slack"]],
        adversary,
        POINT,
        0.1,
        row_data=pd.Series({"other": 7.0, "slack": 1.0}),
    )
    assert cp.Problem(cp.Minimize(limit), safe).solve() == pytest.approx(5 + 3 * 3 - 1, rel=1e-4)


def test_verify_matches_the_evidence():
    adversary = adv.Covariance(S)
    r = adv.worst_case(LOSS, adversary, POINT)
    frame, (mean, second) = r.to_frame(), r.multipliers
    found = adv.verify(
        LOSS,
        adversary,
        POINT,
        distribution=adv.Distribution(frame[SHUFFLED], frame["mass"]),
        multipliers=[
            pd.Series(mean, NAMES)[SHUFFLED],
            pd.DataFrame(second, NAMES, NAMES).loc[SHUFFLED, SHUFFLED],
        ],
        tol=1e-4,
    )
    assert found.ok and found.lower == pytest.approx(TRUTH["q"])


def test_bounds_are_matched_each_by_its_own_labels():
    lower, upper = pd.Series([0.0, 10, 20], NAMES), pd.Series([1.0, 11, 21], NAMES)
    truth = 1 - (0 - 2 * 11 + 0.5 * 20)
    for box in [
        adv.Box(lower[SHUFFLED], upper[::-1]),
        adv.Box(lower[SHUFFLED].to_dict(), upper.to_numpy()),
        Adversary(lambda z, x, low, up: [low <= z, z <= up], low=lower[SHUFFLED], up=upper),
        Adversary(lambda z, x, b: [z >= b[0].values, z <= b[1].values], b=(lower[::-1], upper)),
    ]:
        assert value(LOSS, box, POINT) == pytest.approx(truth)
    with pytest.raises(SpecError, match="The box is empty"):
        value(LOSS, adv.Box(upper, lower[SHUFFLED]), POINT)
    with pytest.raises(SpecError, match="lower lacks 'income', 'debt'"):
        value(LOSS, adv.Box({"age": 0}, 5), POINT)


def test_the_slopes_of_a_loss_are_matched():
    adversary, w, level = adv.Covariance(S), W[SHUFFLED], cp.Variable(value=0.0)
    for loss in [
        adv.hinge(w, 1),
        adv.hinge(w, 1, intercept=level),
        adv.multiclass_hinge(pd.DataFrame([0 * w, w]), 1),
        adv.MaxAffine([0 * W, -w], [0, 1]),
    ]:
        assert value(loss, adversary, X) == pytest.approx(TRUTH.mean())
    assert adv.hinge(w, 1)(POINT) == 0.5


def test_row_data_is_matched_on_both_axes():
    scales = pd.DataFrame([[1.0, 0, 2], [0, 3, 1], [1, 1, 1]], X.index, NAMES)
    adversary = adv.Ball(1, p=np.inf, scale="row_data")
    r = adv.worst_case(LOSS, adversary, X, row_data=scales.loc[["r", "p", "q"], SHUFFLED])
    assert r.values == pytest.approx(1 - X @ W + scales @ abs(W))
    at_one = value(LOSS, adversary, POINT, row_data=scales.loc["q", SHUFFLED])
    assert at_one == pytest.approx(r.values[1])


def test_what_has_no_labels_or_other_ones_goes_by_position():
    shuffled = S.loc[SHUFFLED, SHUFFLED]
    truth = scarf(1 - X @ W, W.to_numpy() @ shuffled.to_numpy() @ W.to_numpy()).mean()
    for x, given in [
        (X.to_numpy(), shuffled),
        (X, pd.DataFrame(shuffled.to_numpy())),
        (X, pd.DataFrame(shuffled.to_numpy(), list("uvw"), list("uvw"))),
        (pd.DataFrame(X.to_numpy()), pd.DataFrame(shuffled.to_numpy(), [2, 0, 1], [2, 0, 1])),
        (X.set_axis([2, 0, 1], axis=1), pd.DataFrame(shuffled.to_numpy())),
        (X.set_axis(["age", "age", "debt"], axis=1), shuffled),
    ]:
        assert value(LOSS, adv.Covariance(given), x) == pytest.approx(truth)


def test_a_partial_overlap_goes_by_position_and_is_named():
    renamed = S.rename(index={"debt": "Debt"}, columns={"debt": "Debt"})
    with pytest.warns(UserWarning, match="lacks 'debt' and has 'Debt'") as caught:
        assert value(LOSS, adv.Covariance(renamed), X) == pytest.approx(TRUTH.mean())
    assert caught[0].filename == __file__
    sizes = pd.Series([1.0, 2, 3], ["q", "p", "p"])
    spec = Adversary(lambda z, x, row_data: [cp.abs(z - x) <= row_data])
    with pytest.warns(UserWarning, match="by position, since some repeat: 'p'"):
        r = adv.worst_case(LOSS, spec, X.set_axis(["p", "p", "q"]), row_data=sizes)
    assert r.values == pytest.approx((1 - X @ W).to_numpy() + 3.5 * sizes.to_numpy())


def test_a_table_that_a_function_encloses_in_another_order_is_reported():
    w = W[SHUFFLED]
    with pytest.warns(UserWarning, match="w has the labels of x in another order"):
        value(lambda z: cp.pos(1 - z @ w), adv.Covariance(S), POINT)
    in_order = value(lambda z: cp.pos(1 - z @ w[NAMES]), adv.Covariance(S), POINT)
    assert in_order == pytest.approx(TRUTH["q"])


@pytest.mark.parametrize("scale", [{"debt": 2, "age": 3}, pd.Series({"debt": 2, "age": 3})])
@pytest.mark.parametrize("preset", [adv.MeanNorm, adv.MeanSquare, adv.Ball, adv.Wasserstein])
def test_a_scale_names_a_subset(preset, scale):
    named = adv.worst_case(LOSS, preset(0.5, scale=scale), X)
    assert named.value == value(LOSS, preset(0.5, scale=[3, 0, 2]), X.to_numpy())
    frame = named.to_frame()
    assert (frame["income"] == X["income"][frame.index]).all()
    with pytest.raises(SpecError, match="scale names 'debt', 'age', but x has no labels"):
        value(LOSS, preset(0.5, scale=scale), X.to_numpy())
    with pytest.raises(SpecError, match="scale names 'debt'.*Did you mean 'debts'"):
        value(LOSS, preset(0.5, scale=scale), X.rename(columns={"debt": "debts"}))


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
def test_coordinates_by_name(library):
    def spec(xbar, x, row_data):
        both = ["income", "age"]
        return [xbar[both] == x[both], cp.abs(xbar["debt"] - x["debt"]) <= row_data["reach"]]

    def loss(z):
        return cp.pos(z["debt"] - z["age"])

    data = library(pd.DataFrame({"unused": 9.0, "reach": [1.0, 2, 3]}))
    r = adv.worst_case(loss, Adversary(spec), library(X), row_data=data)
    assert r.values == pytest.approx([3, 7, 2])
    assert r.distributions[1].expect(loss) == pytest.approx(7)
    assert "age=0, income=1, debt=7" in repr(r.distributions[1])
    chance = value(adv.probability(lambda z: [z["debt"] >= 11]), adv.Covariance(S), POINT)
    assert chance == pytest.approx(9 / (9 + 36))


def test_integers_are_positions_and_other_labels_are_names():
    adversary = adv.Ball(0)
    assert value(lambda z: z[0], adversary, POINT.set_axis([2, 0, 1])) == pytest.approx(0)
    levels = pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)])
    assert value(lambda z: z["b", 1], adversary, POINT.set_axis(levels)) == pytest.approx(5)
    days = pd.date_range("2020-01-01", periods=3)
    assert value(lambda z: cp.sum(z[days[1:]]), adversary, POINT.set_axis(days)) == pytest.approx(6)


@pytest.mark.parametrize(
    ("loss", "x", "words"),
    [
        (lambda z: z["agee"], X, "names 'agee'.*Did you mean 'age'"),
        (lambda z: z["age"], X.to_numpy(), "x has no labels"),
        (lambda z: z["age"], POINT.set_axis(["age", "age", "debt"]), "which x has twice"),
        (lambda z: (z - 1)["age"], X, r'write xbar\["a"\] - x\["a"\]'),
        (LOSS, X.assign(debt=[1, np.nan, 2]), "column 'debt' of x contains NaN.*on row 'q'"),
        (LOSS, X.assign(debt=pd.array([1, 2, None])), "column 'debt' of x .*on row 'r'"),
        (LOSS, X.assign(debt=list("abc")), "column 'debt' of x does not hold numbers"),
        (LOSS, X.assign(debt=pd.date_range("2020", periods=3)), "'debt' of x has the type Date"),
        (LOSS, LIBRARIES["polars"](X).lazy(), "Collect it first"),
    ],
)
def test_errors_use_the_names(loss, x, words):
    with pytest.raises(SpecError, match=words):
        value(loss, adv.MeanSquare(1), x)


def test_a_message_names_the_row():
    spec = Adversary(lambda z, x, row_data: [cp.abs(z - x) / row_data <= 1])
    with pytest.raises(SpecError, match="on row 'r'"):
        value(LOSS, spec, X, row_data=[1, 1, 0])


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["p", "q", "r"], name="who"),
        pd.Index([7, 7, 3]),
        pd.RangeIndex(3, name="line"),
        pd.date_range("2020", periods=3, tz="UTC"),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["site", "visit"]),
    ],
)
def test_the_table_of_a_result(index):
    r = adv.worst_case(LOSS, adv.Covariance(S), X.set_axis(index))
    frame = r.to_frame()
    rows = np.repeat(range(3), [len(one.weights) for one in r.distributions])
    pd.testing.assert_index_equal(frame.index, index[rows])
    assert list(frame) == ["mass", *NAMES]
    assert np.bincount(rows, frame["mass"]) == pytest.approx(1)
    assert np.bincount(rows, frame["mass"] * LOSS(frame[NAMES])) == pytest.approx(TRUTH.values)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(r)).to_frame(), frame)


def test_the_table_without_labels_or_with_a_feature_called_mass():
    frame = adv.worst_case(LOSS, adv.MeanSquare(1), X.to_numpy()).to_frame()
    assert list(frame) == ["mass", 0, 1, 2] and set(frame.index) == {0, 1, 2}
    assert set(adv.worst_case(LOSS, adv.MeanSquare(1), POINT).to_frame().index) == {"q"}
    r = adv.worst_case(LOSS, adv.MeanSquare(1), X.rename(columns={"debt": "mass"}))
    with pytest.raises(SpecError, match="Rename the feature"):
        r.to_frame()


@pytest.mark.parametrize("number", [float, Fraction, Decimal])
def test_a_nested_list_of_any_numbers_is_a_matrix_by_rows(number):
    A = [[number(1), number(2)], [number(0), number(1)]]
    spec = Adversary(lambda z, x, A: [cp.abs(A @ z) <= 1], A=A)
    assert value(lambda z: z[0], spec, [0, 0]) == pytest.approx(3)


def saved(form):
    return lambda S: np.array([[float(form % entry) for entry in line] for line in S])


def from_correlations_in_float32(S):
    deviations = np.sqrt(np.diag(S))
    D = np.diag(deviations).astype(np.float32)
    return D @ (S / np.outer(deviations, deviations)).astype(np.float32) @ D


@pytest.mark.parametrize("declare", [adv.Covariance, lambda S: Adversary(covariance, S=S)])
@pytest.mark.parametrize(
    "rounded",
    [
        saved("%.10g"),
        saved("%.10f"),
        lambda S: saved("%.10g")(S / 252) * 252,
        lambda S: S.astype(np.float32),
        from_correlations_in_float32,
    ],
)
def test_a_singular_covariance_is_taken_to_within_its_rounding(rounded, declare):
    rng = np.random.default_rng(0)
    root, w = rng.normal(size=(6, 3)) * np.geomspace(0.02, 3, 6)[:, None], rng.normal(size=6)
    exact = root @ root.T
    assert np.linalg.eigvalsh(rounded(exact).astype(float))[0] < -1e-14
    found = value(adv.hinge(w, 1), declare(rounded(exact)), np.zeros(6))
    assert found == pytest.approx(scarf(1, w @ exact @ w))


@pytest.mark.parametrize("declare", [adv.Covariance, lambda S: Adversary(covariance, S=S)])
@pytest.mark.parametrize(
    ("matrix", "words"),
    [
        (1e-4 * np.array([[1, 1.1], [1.1, 1]]), "not positive semidefinite.* -1e-05 to 0.00021"),
        (np.pi * np.array([[1, 1 + 1e-7], [1 + 1e-7, 1]]), "not positive semidefinite"),
        (np.array([[0, 1e-12], [1e-12, 1]]), "not positive semidefinite"),
        (np.array([[1, 0.5], [0.4, 1]]), "not symmetric: it has 0.5 at .0, 1. and 0.4"),
    ],
)
def test_a_matrix_that_is_no_covariance(matrix, words, declare):
    with pytest.raises(SpecError, match=words):
        value(lambda z: cp.pos(z[0]), declare(matrix), [0, 0])


def test_samples_that_are_given_as_one_point():
    samples, ball = np.array([8.0, 10, 12, 14]), adv.Wasserstein(0.5)
    with pytest.raises(SpecError, match=r"x\[:, None\]") as caught:
        value(lambda z: cp.pos(z - 11), ball, samples)
    assert "cp.sum" not in str(caught.value)
    assert value(lambda z: cp.pos(z - 11), ball, samples[:, None]) == pytest.approx(1.5)


def test_a_vector_radius_is_sent_to_scale():
    with pytest.raises(SpecError, match="set it to 1 and pass them as scale="):
        adv.Ball([1, 2, 3], p=np.inf)
    moved = value(LOSS, adv.Ball(1, p=np.inf, scale=[1, 2, 3]), POINT)
    assert moved == pytest.approx(0.5 + 1 + 4 + 1.5)


def test_an_item_that_is_no_constraint_is_located():
    spec = Adversary(lambda z, x: [E(z) == x, z >= 0, E(cp.abs(z))])
    with pytest.raises(SpecError, match="at index 2 .* not a constraint"):
        value(cp.abs, spec, 1)


def test_a_thousand_adversaries_in_one():
    adversary = adv.Ball(0.5)
    for k in range(1000):
        adversary = adversary & adv.Ball(1 + k) if k % 100 else adv.Ball(1 + k) & adversary
    twin = pickle.loads(pickle.dumps(copy.deepcopy(adversary)))
    assert repr(twin) == repr(adversary) and repr(twin).count("&") == 1000
    (deepest,) = (k for k, v in twin.get_params().items() if isinstance(v, float))
    twin.set_params(**{deepest: 0.25})
    assert value(cp.abs, twin, 0) == pytest.approx(0.25)
    assert adversary.get_params()[deepest] == 0.5


def test_a_message_quotes_a_coordinate_by_its_name():
    x = pd.Series({"age": 30.0, "income": 2.0})
    concave = adv.Adversary(lambda z, x: [adv.E(cp.log(z["income"])) <= 1, z["age"] == 30])
    with pytest.raises(adv.SpecError, match=r"log\(xbar\['income'\]\)"):
        adv.worst_case(lambda z: z[0], concave, x)


def test_a_table_of_results_that_would_not_fit_is_refused(monkeypatch):
    result = adv.worst_case(lambda z: cp.pos(z[0]), adv.MeanSquare(1), np.zeros((800, 1000)))
    monkeypatch.setattr("advsvm.memory.memory_limit", lambda: 10**6)
    with pytest.raises(adv.SpecError, match=r"This table .* \.distributions\[row\]"):
        result.to_frame()
    assert result.distributions[799].expect(lambda z: max(z[0], 0)) == pytest.approx(0.5)


ORIGIN, LIMITS = pd.Series(0.0, ["age", "income"]), pd.Series({"income": 100.0, "age": 1.0})


def age(z):
    return z["age"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("names", [["income", "age"], ["age"], "age"])
def test_a_keyword_takes_the_names_that_xbar_does(names):
    box = adv.Adversary(lambda z, x, u: [cp.abs(z[names]) <= u[names]], u=LIMITS)
    assert adv.worst_case(age, box, ORIGIN).value == pytest.approx(1)


def test_data_in_one_order_beside_xbar_in_another_is_warned_of():
    by_keyword = adv.Adversary(lambda z, x, u: [cp.abs(z[["income", "age"]]) <= u], u=LIMITS)
    with pytest.warns(UserWarning, match="Index u by the same list"):
        adv.worst_case(age, by_keyword, ORIGIN)
    by_row = adv.Adversary(lambda z, x, row_data: [cp.abs(z[["income", "age"]]) <= row_data])
    with pytest.warns(UserWarning, match="Index row_data by the same list"):
        adv.worst_case(age, by_row, ORIGIN, row_data=LIMITS)


def test_lists_of_tables_are_matched():
    X, ball = pd.DataFrame([ORIGIN, ORIGIN]), adv.Ball(1, scale="row_data")
    assert adv.worst_case(age, ball, X, row_data=[LIMITS] * 2).value == pytest.approx(1)
    rows = [LIMITS, LIMITS[::-1]]
    assert adv.worst_case(lambda z: z[0], adv.Ball(0), rows).values == pytest.approx([100, 100])


def test_heights_and_masses_follow_their_table():
    table = pd.DataFrame([[1.0], [-1.0]], ["up", "down"])
    series = pd.Series({"down": 0.25, "up": 0.75})
    assert adv.MaxAffine(table, series)([2.0]) == 2.75
    assert adv.Distribution(table, series).expect(lambda z: z[0]) == 0.5


def _within(z, x, u):
    return [cp.abs(z) <= u]


def test_a_table_that_is_held_indirectly_is_warned_of():
    settings, table = {"u": LIMITS}, LIMITS.to_frame("high")
    for spec in [
        lambda z, x: [cp.abs(z) <= settings["u"]],
        lambda z, x: [cp.abs(z) <= table["high"]],
        partial(_within, u=LIMITS),
    ]:
        with pytest.warns(UserWarning, match="labels of x in another order"):
            adv.worst_case(age, adv.Adversary(spec), ORIGIN)


@pytest.mark.parametrize("shuffled", ["x", "row_data"])
def test_a_shuffled_default_index_is_warned_of(shuffled):
    tables = {name: pd.DataFrame({"age": [1.0, 4.0]}) for name in ("x", "row_data")}
    tables[shuffled] = tables[shuffled].iloc[::-1]
    with pytest.warns(UserWarning, match="index of row_data is that of the rows"):
        adv.worst_case(age, adv.Ball(1, scale="row_data"), **tables)


def test_what_is_no_feature_is_refused():
    stored = pa.Table.from_pandas(pd.DataFrame({"age": [0.0, 0, 0]}, index=[7, 3, 50]))
    with pytest.raises(adv.SpecError, match="preserve_index=False"):
        adv.worst_case(cp.sum, adv.Ball(0), stored)
    with pytest.raises(adv.SpecError, match="masked"):
        adv.worst_case(cp.sum, adv.Ball(0), list(np.ma.masked_less([[1.0, 2], [-1, 2]], 0)))


def test_a_keyword_that_is_symmetric_to_rounding_is_matched_on_both_axes():
    M = pl.DataFrame({"income": [1e4, 1e-17], "age": [0.0, 1.0]})
    moments = adv.Adversary(lambda z, x, M: [adv.E(adv.outer(z)) << M], M=M)
    with pytest.warns(UserWarning, match="symmetric"):
        assert adv.worst_case(age, moments, ORIGIN).value == pytest.approx(1)


def test_the_remedies_for_many_variances_and_thresholds_work():
    with pytest.raises(adv.SpecError, match="their square roots as scale="):
        adv.MeanSquare([1, 4])
    roots = adv.MeanSquare(1, scale=np.sqrt([1, 4]))
    assert adv.worst_case(lambda z: cp.abs(z[1]), roots, [0, 0]).value == pytest.approx(2)
    huber = adv.Adversary(lambda z, x, row_data: [adv.E(cp.huber(z, row_data)) <= 1])
    with pytest.raises(adv.SpecError, match=r"cp.abs\(row_data\)"):
        adv.worst_case(lambda z: z, huber, 0, row_data=2.0)
