"""Only cluster/ray_internals.py uses what Ray does not promise to keep."""

import ast
import pkgutil
import re
from contextlib import suppress

import pytest
from ray.data import DataContext, Dataset
from ray.util.annotations import _get_annotation_type
from scripts import ROOT

DOCUMENTED = {"RAY_ADDRESS", "RAY_AUTH_MODE", "RAY_CHDIR_TO_TRIAL_DIR", "RAY_USAGE_STATS_ENABLED"}
# datasets/ cannot import cluster/, and Ray's user guide shows both settings.
EXCUSED = {"datasets/pipeline.py": {"context.execution_options", "context.enable_progress_bars"}}


def is_for_developers(part):
    return _get_annotation_type(part) == "DeveloperAPI"


def is_public(name):
    if re.search(r"\._(?!_)", name):
        return False
    with suppress(AttributeError, ValueError):  # An attribute of what a call returns.
        return not is_for_developers(pkgutil.resolve_name(name))
    return True


def reaches(source):
    """What shows without running it. A private attribute of an object that Ray returned does not."""
    nodes, imported, found = list(ast.walk(ast.parse(source))), {"ray": "ray"}, set()
    methods = {name for name, method in vars(Dataset).items() if is_for_developers(method)}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = (text := ast.unparse(node)).partition(".")
            names.add(f"{imported.get(root)}.{rest}")
            if node.attr in methods or node.attr.startswith("__ray"):
                found.add(node.attr)
            if node.attr in DataContext.__dataclass_fields__ and text.endswith(f".context.{node.attr}"):
                found.add(f"context.{node.attr}")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found |= set(re.findall(r"\bRAY_\w+|\bray(?:\.\w+)*\._[a-z]\w*", node.value)) - DOCUMENTED
    return found | {name for name in names if name.startswith("ray.") and not is_public(name)}


def test_no_other_module_reaches_into_ray():
    files = [file for folder in ("cluster", "datasets", "trainers") for file in (ROOT / folder).rglob("*.py")]
    sources = {str(file.relative_to(ROOT)): file.read_text() for file in [*files, *ROOT.glob("src/lockstep/*.py")]}
    found = {name: own for name, text in sources.items() if "ray" in text.lower() and (own := reaches(text))}
    assert found.pop("cluster/ray_internals.py")
    assert found == EXCUSED, "Move these uses to cluster/ray_internals.py, with a test for each."


@pytest.mark.parametrize(
    "source",
    [
        "import ray._private.node",
        "from ray.tune.schedulers.pbt import _explore as explore",
        "from ray.tune.search.sample import Float",
        "from ray import tune; tune.search.Searcher",
        "import ray.train; ray.nodes()",
        "dataset.to_arrow_refs()",
        "dataset.context.target_max_block_size = 1",
        "actor.__ray_ready__.remote()",
        "os.environ['RAY_enable_metrics_collection'] = '0'",
        "import_module('ray.data._internal.stats')",
    ],
)
def test_each_way_in_is_seen(source):
    assert reaches(source)
