"""Checks the project's structure: its import graph, its packaging lists and its public docstrings."""

import ast
import graphlib
import tomllib

import grimp

from tests.support.paths import REPOSITORY_ROOT

SETUPTOOLS_CONFIG = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
PACKAGE_DIRECTORY = REPOSITORY_ROOT / "cueline"
UNPACKAGED_PATHS = {PACKAGE_DIRECTORY / "examples" / "README.md"}


def list_package_files():
    """Return the files under `cueline/`, including those in the top-level directories that it links to."""
    return [
        path
        for path in PACKAGE_DIRECTORY.glob("**/*", recurse_symlinks=True)
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    ]


def get_package_directory(package_name):
    return REPOSITORY_ROOT.joinpath(*package_name.split("."))


def iter_undocumented_names(statements):
    """Yield the public classes, functions and methods in `statements` that have no docstring."""
    for node in statements:
        if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
        if node.name.startswith("_") or "overload" in decorators or f"{node.name}.setter" in decorators:
            continue
        if not ast.get_docstring(node):
            yield node.name
        if isinstance(node, ast.ClassDef):
            yield from (f"{node.name}.{name}" for name in iter_undocumented_names(node.body))


def test_modules_form_no_import_cycle():
    graph = grimp.build_graph("bench", "cueline", "tests", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    sorted_modules = list(graphlib.TopologicalSorter(imports).static_order())  # A cycle raises `CycleError`.
    assert sorted_modules.index("cueline.actors.tools.executor") < sorted_modules.index("cueline")


def test_setuptools_lists_every_package():
    directories = {path.parent for path in list_package_files() if path.name == "__init__.py"}
    assert directories == set(map(get_package_directory, SETUPTOOLS_CONFIG["packages"]))


def test_every_file_is_a_packaged_module_or_package_data():
    packaged_paths = set()
    for package_name in SETUPTOOLS_CONFIG["packages"]:
        for pattern in ("*.py", *SETUPTOOLS_CONFIG["package-data"].get(package_name, ())):
            packaged_paths.update(get_package_directory(package_name).glob(pattern))
    assert set(list_package_files()) - packaged_paths == UNPACKAGED_PATHS


def test_public_definitions_have_docstrings():
    undocumented_names = [
        f"{path.relative_to(REPOSITORY_ROOT)}: {name}"
        for path in list_package_files()
        if path.suffix == ".py"
        for name in iter_undocumented_names(ast.parse(path.read_text()).body)
    ]
    assert undocumented_names == []
