"""The shape of the package: which way imports run, what loads when, and what it knows of CVXPY."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import advsvm

ROOT = Path(advsvm.__file__).parent
TREES = {
    path.relative_to(ROOT).with_suffix("").as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in ROOT.rglob("*.py")
}
LAYERS = [
    "errors", "memory", "display", "spec", "certify", "trainers", "reformulate", "solvers",
    "derivation", "api", "duality", "decisions", "distributed", "estimators", "games", "plotting",
    "testing", "__init__", "__main__",
]  # fmt: skip

# Everything that the package uses of CVXPY beyond its documented interface, by file. The two files
# that read expression trees also rely on `.args`, `.copy`, and the names of CVXPY's classes.
INTERNALS = {
    "spec/atoms": """AffAtom Elementwise _supports_diffengine _value_impl get_data
        graph_implementation is_atom_concave is_atom_convex is_decr is_incr shape_from_args
        unpack""",
    "spec/trees": """AffAtom Atom Elementwise _domain
        is_atom_affine is_atom_concave is_atom_convex is_decr is_incr original_p""",
    "solvers/backend": "Solution invert settings solve_via_data unpack",
    "solvers/variables": "save_value",
    "decisions/optimise": "save_value",
    "api/programs": "save_value",
    "decisions/model": "Solution dual_variables save_value",  # and it sets a Problem's outcome
    "duality/lagrange": "Solution settings unpack",
    "spec/slack_cones": "dual_variables",
    "distributed/site": "settings",
}
UNDOCUMENTED = {
    "_domain", "_supports_diffengine", "_value_impl", "dual_variables", "get_data",
    "graph_implementation",
    "invert", "is_atom_affine", "is_atom_concave", "is_atom_convex", "is_decr", "is_incr",
    "original_p", "save_value", "settings", "shape_from_args", "solve_via_data", "unpack",
}  # fmt: skip


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer(name):
    return LAYERS.index(name if name in LAYERS else "__init__")


def solver_calls(tree):
    """The names by which a file could reach an optimiser. NumPy's linear algebra is none."""
    foreign = [name for name in imports(tree) if not name.startswith("advsvm.")]
    names = {part for name in foreign for part in name.split(".")}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not ast.unparse(node.value).endswith("linalg"):
            names.add(node.attr)
    return names & {"clarabel", "scs", "optimize", "solve", "solve_via_data", "import_module"}


@pytest.mark.parametrize("module", TREES)
def test_imports_run_one_way(module):
    own = module.split("/")[0]
    assert own in LAYERS
    for name in imports(TREES[module]):
        package, part, *_ = [*name.split("."), "__init__"]
        assert package != "advsvm" or layer(part) <= layer(own), name
        assert (own, package) != ("trainers", "cvxpy")


@pytest.mark.parametrize("module", [module for module in TREES if module.startswith("certify/")])
def test_the_checker_stands_alone_and_calls_no_solver(module):
    for name in imports(TREES[module]):
        package, part, *_ = [*name.split("."), "__init__"]
        assert package != "advsvm" or part in ("spec", "errors", "display", "certify"), name
        assert package in {"advsvm", "cvxpy", "numpy", "scipy", *sys.stdlib_module_names}, name
    assert not solver_calls(TREES[module])


def test_what_the_checker_imports_calls_no_solver():
    trusted = [module for module in TREES if layer(module.split("/")[0]) < layer("certify")]
    assert not {module: calls for module in trusted if (calls := solver_calls(TREES[module]))}
    assert solver_calls(TREES["solvers/backend"])


def test_no_files_import_each_other():
    def files(tree):
        paths = {name.removeprefix("advsvm.").replace(".", "/") for name in imports(tree)}
        return (paths | {path.rpartition("/")[0] for path in paths}) & TREES.keys()

    graph = {module: files(tree) - {module} for module, tree in TREES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(TREES)


def test_each_use_of_cvxpys_internals_is_listed():
    def internals(tree):
        paths = [name.split(".") for name in imports(tree) if name.startswith("cvxpy.")]
        names = {path[-1] for path in paths if path[1] != "constraints"}
        for node in ast.walk(tree):
            name = node.name if isinstance(node, ast.FunctionDef) else getattr(node, "attr", None)
            names |= {name} & UNDOCUMENTED
        return names

    found = {module: internals(tree) for module, tree in TREES.items()}
    del found["spec/cones"], found["testing/search"]  # our `unpack`, Hypothesis' `settings`
    listed = {module: set(names.split()) for module, names in INTERNALS.items()}
    assert {module: names for module, names in found.items() if names} == listed


def test_importing_loads_no_heavy_package():
    code = "import sys, advsvm; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "cvxpy" in loaded.split()
    assert not {"numba", "sklearn", "dask", "matplotlib"} & set(loaded.split())


def test_importing_leaves_scipys_optimisers_to_their_first_use():
    code = "import sys, cvxpy; old = {*sys.modules}; import advsvm; print(*{*sys.modules} - old)"
    added = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "advsvm" in added.split() and "scipy.optimize" not in added.split()


def test_every_public_name_is_documented():
    assert all(getattr(advsvm, name).__doc__ for name in advsvm.__all__)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("advsvm.testing")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delitem(vars(advsvm), "testing", raising=False)
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[test\]"'):
        advsvm.testing  # noqa: B018


def test_the_demo(capsys):
    from advsvm.__main__ import main

    assert main() == 0
    assert capsys.readouterr().out.count("Certificate: ok") == 2
