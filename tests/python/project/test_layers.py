"""The package's imports point one way, and each kind of knowledge stays in its place."""

import ast
import graphlib
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

import maskwise

ROOT = Path(maskwise.__file__).parent
# Each may import from itself and from earlier rows.
LAYERS = [
    {"_core", "_pickles"},
    {"_base"},
    {"_masks"},
    {"_calls", "_mask_types"},
    {"torch", "jax"},
    {"_attention"},
    {""},
    {"transformers", "flash_attn", "distributed"},
    {"bettertransformer"},
    {"_cli"},
    {"__main__"},
]
RANKS = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.rglob("*.py"), ROOT / "_core.pyi"]
}
TREES = {
    name: ast.parse(path.read_text("utf-8")) for name, path in FILES.items() if path.suffix == ".py"
}


def part_of(module):
    return [*module.split("."), ""][1]


def imports_of(module, tree):
    """Those inside functions too."""
    is_package = module in FILES and FILES[module].name == "__init__.py"
    package = module if is_package else module.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{base}.{alias.name}" for alias in node.names):
                yield base if base in FILES and name not in FILES else name


def upward_imports(module, tree):
    own = part_of(module)
    return [
        name
        for name in imports_of(module, tree)
        if name in FILES and part_of(name) != own and RANKS[part_of(name)] >= RANKS[own]
    ]


def private_torch_names(module, tree):
    dotted = [ast.unparse(x) for x in ast.walk(tree) if isinstance(x, ast.Attribute)]
    names = [*imports_of(module, tree), *dotted]
    return [name for name in names if re.match(r"torch(\.\w+)*\._[^_]", name)]


def test_imports_point_down():
    assert [(name, x) for name, tree in TREES.items() for x in upward_imports(name, tree)] == []


def test_no_imports_go_in_a_circle():
    graph = {name: set(imports_of(name, tree)) & set(FILES) for name, tree in TREES.items()}
    assert "maskwise._masks.lowering" in graph["maskwise._masks"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_lower_layers_import_no_framework():
    for name, tree in TREES.items():
        if RANKS[part_of(name)] < RANKS["torch"]:
            roots = {x.partition(".")[0] for x in imports_of(name, tree)}
            assert not roots & {"torch", "jax", "transformers", "scipy"}, name


def test_pytorchs_private_names_are_in_one_module():
    assert [
        (name, x) for name, tree in TREES.items() for x in private_torch_names(name, tree)
    ] == []


def test_only_the_masks_folder_reads_an_expressions_fields():
    for name, tree in TREES.items():
        fields = {x.attr for x in ast.walk(tree) if isinstance(x, ast.Attribute)}
        assert part_of(name) == "_masks" or not fields & {"_nodes", "_arrays"}, name


@pytest.mark.parametrize(
    ("rule", "source"),
    [
        (upward_imports, "from .._attention import attention"),
        (upward_imports, "from .. import Mask"),
        (upward_imports, "def late(): import maskwise.jax"),
        (private_torch_names, "from torch.utils import _pytree"),
        (private_torch_names, "def late(): torch._C._is_tracing()"),
    ],
)
def test_a_broken_rule_is_noticed(rule, source):
    assert rule("maskwise.torch._new", ast.parse(source))
