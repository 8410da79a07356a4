"""The package is laid out as docs/architecture.md says, and its imports run one way."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import recipe_optim

PACKAGE = Path(recipe_optim.__file__).parent
PAGE = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
TREE = PAGE.partition("```python-tree\n")[2].partition("```")[0]
#: Each imports only from those before it.
LAYERS = [*(Path(line.split()[0]).stem for line in TREE.splitlines()), "__init__", "__main__"]


def imports() -> dict[str, set[str]]:
    """The modules that each module imports, also inside functions and for type checking only."""
    files = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph: dict[str, set[str]] = {"_native": set()}
    for module, path in files.items():
        names, package = [], f"recipe_optim.{module}".rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                source = resolve_name("." * node.level + (node.module or ""), package)
                names += [source, *(f"{source}.{alias.name}" for alias in node.names)]
        own = {name.removeprefix("recipe_optim.") for name in names if name.startswith("recipe_optim.")}
        graph[module] = own & {*files, "_native"}
    return graph


def layer(module: str) -> int:
    return LAYERS.index(module.partition(".")[0])


def test_no_module_imports_from_a_later_layer() -> None:
    graph = imports()
    assert {layer(module) for module in graph} == set(range(len(LAYERS)))
    assert "_step.controller" in graph["optimizer"]
    assert [
        (module, other) for module, others in graph.items() for other in others if layer(other) > layer(module)
    ] == []


def test_there_is_no_cycle_within_a_layer() -> None:
    graph = imports()
    assert set(TopologicalSorter(graph).static_order()) == graph.keys()
