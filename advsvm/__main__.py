"""A tour on data bundled with scikit-learn: ``python -m advsvm``."""

import cvxpy as cp
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import advsvm as adv
from advsvm import E


def noise(xbar: cp.Expression, x: cp.Expression, sigma: float) -> list:
    return [E(xbar) == x, E(cp.sum_squares(xbar - x)) == sigma]


def main() -> int:
    """Print the tour, and return 0 if everything in it was certified."""
    adversary = adv.Adversary(noise, sigma=0.3)
    loss, x = adv.multiclass_hinge([[1, 0], [-1, 1], [0, -2]], 0), [0.5, 0.2]
    print("1. Declare what the adversary may do to a point.", adversary, sep="\n\n")

    print("\n2. Compile it against a multiclass hinge.")
    for form in ("lmi", "cone"):
        print("", adv.compile(loss, adversary, x, form=form), sep="\n")

    result = adv.worst_case(loss, adversary, x, form="cone")
    print("\n3. Solve, and check the answer from both sides.")
    print("", result.distribution, result.certificate, sep="\n")

    print("\n4. Train on digits (the first run compiles the trainer).\n", flush=True)
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X / 16, y, random_state=0)
    model = adv.RobustSVC(adversary.set_params(sigma=0.02)).fit(X_train, y_train)
    print(f"Test accuracy: {model.score(X_test, y_test):.3f}", model.certificate_, sep="\n")
    return 0 if result.certificate.ok and model.certificate_.ok else 1


if __name__ == "__main__":
    raise SystemExit(main())
