"""Which of the package's files import which, in functions and for type checking too."""

import ast
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "torch_hopper"


@cache
def imported_names(source):
    """Each as the list of its absolute name's parts."""
    package, names = source.relative_to(PACKAGE.parent).parts[:-1], []
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = [*base, *filter(None, (node.module or "").split("."))]
            names += [[*module, alias.name] for alias in node.names]
    return names


def file_of(name):
    """That of the module of this name, or else of the module that defines it."""
    path = PACKAGE.parent.joinpath(*name)
    found = [x for x in (path.with_suffix(".py"), path / "__init__.py") if x.is_file()]
    return found[0] if found else file_of(name[:-1])


@cache
def imported(source):
    return frozenset(file_of(name) for name in imported_names(source) if name[0] == PACKAGE.name)


def reached(sources):
    """These files, and all that they import, directly or not."""
    found = newest = set(sources)
    while newest:
        newest = {other for source in newest for other in imported(source)} - found
        found = found | newest
    return found
