"""Describes the Python API of whichever kpx is first on the path.

To record a release: python tests/python_api.py > tests/python_api.json
"""

import ast
import enum
import inspect
import json
import pkgutil
import textwrap
from importlib import import_module
from typing import Literal, get_args, get_origin

MODULES = (
    "kpx.frontend",
    "kpx.net",
    "kpx.errors",
    "kpx.config",
    "kpx.sync.model",
    "kpx.kube.objects",
    "kpx.kube.manifests",
    "kpx.dataplane.interface",
    "kpx.dataplane.backends",
    "kpx.serve",
    "kpx.diagnose.report",
    "kpx.cli.main",
)


def modules():
    plan = pkgutil.iter_modules(import_module("kpx.plan").__path__, "kpx.plan.")
    return [*MODULES, *(module.name for module in plan)]


def defined_names(module):
    """What the module exports or defines. What it only imports is not its API."""
    if hasattr(module, "__all__"):
        return module.__all__
    names = []
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.append(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            names += [node.id for node in stored(target, ast.Name)]
    return [name for name in names if not name.startswith("_") and name != "log"]


def stored(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind) and isinstance(node.ctx, ast.Store)]


def members(cls):
    """The public methods, properties and fields, and the attributes that methods assign."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("kpx."):
            tree = ast.parse(textwrap.dedent(inspect.getsource(base)))
            names |= set(vars(base))
            names |= {n.attr for n in stored(tree, ast.Attribute) if ast.unparse(n.value) == "self"}
    return sorted(name for name in names if not name.startswith("_"))


def parameters(function):
    """As in a signature, except that a default is only an `=` and a keyword-only name starts with `*,`."""
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "*,", "POSITIONAL_ONLY": "/"}
    return [
        marks.get(p.kind.name, "") + p.name + "=" * (p.default is not p.empty)
        for p in inspect.signature(function).parameters.values()
    ]


def describe(value):
    if get_origin(value) is Literal:
        return {"choices": list(get_args(value))}
    if isinstance(value, enum.Enum):
        return {"value": value.value}
    if inspect.isroutine(value) or (
        inspect.isclass(value) and value.__module__.startswith("kpx.") and has_own_constructor(value)
    ):
        return {"parameters": parameters(value)}
    return {}


def has_own_constructor(cls):
    return not issubclass(cls, enum.Enum | BaseException) and not getattr(cls, "_is_protocol", False)


def entries(module, name):
    """The name's description, and for a class those of its members."""
    value = getattr(module, name)
    found = {name: describe(value)}
    if inspect.isclass(value):
        found |= {f"{name}.{member}": describe(getattr(value, member, None)) for member in members(value)}
    return found


if __name__ == "__main__":
    lines = [
        f"{json.dumps(f'{module.__name__}:{key}')}: {json.dumps(entry)}"
        for module in map(import_module, modules())
        for name in defined_names(module)
        for key, entry in entries(module, name).items()
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
