"""pyproject.toml declares what the code imports, and constraints.txt pins a version that it allows."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from runs import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
# DeepSpeed runs ninja as a program. Accelerate's tracker, fsspec and SentencePiece's converter import the others.
USED_WITHOUT_AN_IMPORT = {"ninja", "tensorboard", "s3fs", "protobuf"}
# These may not be installed, so their distributions cannot be looked up.
OPTIONAL = {"backports": "backports-zstd", "deepspeed": "deepspeed", "lance": "pylance", "lm_eval": "lm-eval"}


def by_name(lines):
    return {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}


def imported_modules():
    for path in (*(ROOT / "framework").rglob("*.py"), *(ROOT / "launch").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_the_declared_dependencies_are_the_imported_ones():
    modules = set(imported_modules()) - sys.stdlib_module_names - {"framework", "compression"}  # New in Python 3.14.
    installed = packages_distributions()
    imported = {OPTIONAL.get(module) or canonicalize_name(installed[module][0]) for module in modules}
    user_extras = [line for name, lines in EXTRAS.items() if name != "dev" for line in lines]
    assert imported | USED_WITHOUT_AN_IMPORT == by_name([*PROJECT["dependencies"], *user_extras]).keys()


def test_every_dependency_is_pinned_within_its_bounds():
    pins = by_name(line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#"))
    declared = by_name([*PROJECT["dependencies"], *(line for lines in EXTRAS.values() for line in lines)])
    del declared[PROJECT["name"]]
    for name, requirement in declared.items():
        (pin,) = pins[name].specifier
        assert pin.version in requirement.specifier, name
