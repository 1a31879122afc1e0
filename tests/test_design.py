"""The shape of the package: which way imports run, what loads when, and what it knows of CVXPY."""

import ast
import copy
import inspect
import re
import subprocess
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from cvxpy.reductions.dcp2cone.cone_matrix_stuffing import ConeDims
from cvxpy.reductions.reduction import Reduction
from cvxpy.reductions.solution import Solution
from cvxpy.utilities.canonical import Canonical

import advsvm

ROOT = Path(advsvm.__file__).parent
TREES = {
    path.relative_to(ROOT).with_suffix("").as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in ROOT.rglob("*.py")
}
LAYERS = [
    "errors", "memory", "display", "spec", "certify", "trainers", "reformulate", "solvers",
    "derivation", "api", "duality", "decisions", "fitting", "audits", "sites", "distributed",
    "estimators", "games", "plotting", "testing", "__init__", "__main__",
]  # fmt: skip

# The attributes of CVXPY's objects that the package uses, and that CVXPY's manual describes.
DOCUMENTED = {
    "attributes", "constraints", "domain", "get_problem_data", "id", "is_affine", "is_complex",
    "is_constant", "is_convex", "is_dcp", "is_hermitian", "is_mixed_integer", "is_nonneg",
    "is_nonpos", "solution", "solver_stats", "transforms", "var_dict",
}  # fmt: skip

# Everything else that it uses of CVXPY, by file. A name that is also ours or NumPy's cannot be told
# apart, such as `.args`, `.copy` and `.numeric`. Nor can the names of CVXPY's classes, as strings.
INTERNALS = {
    "spec/atoms": """AffAtom Elementwise _grad _supports_diffengine _value_impl get_data
        graph_implementation is_atom_concave is_atom_convex is_decr is_incr shape_from_args
        sign_from_args unpack""",
    "spec/trees/functions": """approx_error is_atom_concave is_atom_convex is_decr is_incr k
        nonneg_wrap original_p""",
    "spec/trees/parts": "Atom M",
    "spec/trees/problems": "Atom _domain _value approx_error is_atom_affine quad_approx",
    "spec/trees/reading": "AffAtom Elementwise axis is_atom_affine k original_p quad_approx",
    "spec/trees/values": "Atom M axis is_atom_affine original_p",
    "spec/conic": "nonneg p3d psd soc",
    "spec/events": "axis",
    "spec/slack_cones": "axis dual_variables",
    "solvers/backend": "Solution attr dual_vars invert iterations settings solve_via_data unpack",
    "solvers/direct": "nonneg p3d pnd psd soc",
    "solvers/variables": "save_value",
    "decisions/optimise": "save_value",
    "api/programs": "save_value",
    "decisions/model": "Solution _solution _status _value dual_variables save_value",
    "duality/check": "NAME",
    "duality/lagrange": "Solution attr dual_vars opt_val primal_vars settings unpack",
    "sites/site": "settings",
}
CVXPY_BASES = {"AffAtom", "Elementwise", "_Identity", "cp.Problem"}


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
        paths |= {path.rpartition("/")[0] for path in paths}
        return (paths | {f"{path}/__init__" for path in paths}) & TREES.keys()

    graph = {module: files(tree) - {module} for module, tree in TREES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(TREES)


def cvxpys_attributes():
    """Those of its expressions, constraints, problems and reductions, and of their instances."""
    classes, names = [Canonical, Reduction, Solution, ConeDims], set()
    for cls in classes:
        classes += [child for child in cls.__subclasses__() if child not in classes]
        if cls.__module__.startswith("cvxpy."):
            names |= set(dir(cls))
    for module in {cls.__module__ for cls in classes if cls.__module__.startswith("cvxpy.")}:
        source = inspect.getsource(sys.modules[module])
        names |= set(re.findall(r"self\.(\w+)(?:: [^=]+)? = ", source))
    return names


def own_attributes():
    """What the package's classes define, but for those that derive from CVXPY's."""
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    classes, names = [node for node in nodes if isinstance(node, ast.ClassDef)], set()
    for cls in classes:
        if not {ast.unparse(base) for base in cls.bases} & CVXPY_BASES:
            names |= {getattr(item, "name", None) for item in cls.body}
            names |= {ast.unparse(i.target) for i in cls.body if isinstance(i, ast.AnnAssign)}
            names |= set(re.findall(r"self\.(\w+)", ast.unparse(cls)))
    return names


@cache
def undocumented():
    common = [np, np.ndarray, np.random.Generator, sp, sp.csr_array, sp.coo_array, copy, str, dict]
    others = {name for owner in common for name in dir(owner)}
    return cvxpys_attributes() - others - own_attributes() - DOCUMENTED


def meets_cvxpy(tree):
    """Whether a file imports it, or reads an expression that a node or a constraint keeps."""
    kept = {getattr(node, "attr", None) for node in ast.walk(tree)} & {"source", "written", "theta"}
    return bool(kept) or any(name.startswith("cvxpy") for name in imports(tree))


def internals(tree):
    """What a file imports from CVXPY's submodules, and the names that it reads or overrides."""
    paths = [name.split(".") for name in imports(tree) if name.startswith("cvxpy.")]
    imported, names = {path[-1] for path in paths if path[1] != "constraints"}, set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "cp":
            names.add(node.attr)
        elif isinstance(node, ast.Attribute) and inspect.ismodule(getattr(cp, node.attr)):
            imported.add(node.attr)
        elif isinstance(node, ast.ClassDef) and set(map(ast.unparse, node.bases)) & CVXPY_BASES:
            names |= {item.name for item in node.body if isinstance(item, ast.FunctionDef)}
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names |= {c.value for c in ast.walk(node.args[1]) if isinstance(c, ast.Constant)}
    return (imported - DOCUMENTED) | (names & undocumented())


def test_each_use_of_cvxpys_internals_is_listed():
    """A listed name may be unknown to an older CVXPY, but must still occur in its file."""
    listed = {module: set(names.split()) for module, names in INTERNALS.items()}
    users = {m: tree for m, tree in TREES.items() if meets_cvxpy(tree)}
    found = {module: internals(tree) - listed.get(module, set()) for module, tree in users.items()}
    assert not {module: names for module, names in found.items() if names}
    for module, names in listed.items():
        assert names <= set(re.findall(r"\w+", ast.unparse(TREES[module]))), module


@pytest.mark.parametrize(
    "code, name",
    [
        ("expr.canonical_form", "canonical_form"),
        ("power.p_used", "p_used"),
        ("getattr(problem, '_solver_cache')", "_solver_cache"),
        ("class Ours(AffAtom):\n def is_atom_smooth(self): ...", "is_atom_smooth"),
        ("from cvxpy.lin_ops import lin_utils", "lin_utils"),
        ("cp.utilities.shape", "utilities"),
    ],
)
def test_a_new_use_of_an_internal_is_seen(code, name):
    assert internals(ast.parse(code)) == {name}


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
