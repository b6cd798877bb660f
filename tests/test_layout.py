"""Imports point one way, along the pipeline."""

import ast
import collections
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    *("errors", "options", "region", "transforms", "ir", "emit", "runtime", "simulate", "verify", "codegen"),
    *("kernel", "fx", "plan", "inductor", "dry_run", "report", "measure", "calibrate", "cli"),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules():
    package = ROOT / "inductor_ext"
    for path in package.rglob("*.py"):
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        if not layer.startswith("__"):
            yield path, layer


def test_a_layer_imports_only_earlier_ones():
    for path, layer in modules():
        used = {name.split(".")[1] for name in imports(path) if name.startswith("inductor_ext.")}
        assert all(LAYERS.index(other) <= LAYERS.index(layer) for other in used), path


def test_only_two_packages_import_inductor():
    for path, layer in modules():
        uses_inductor = any(name.startswith("torch._inductor") for name in imports(path))
        assert layer in ("inductor", "dry_run") or not uses_inductor, path


def test_loading_a_target_needs_nothing_above_it():
    for path in (ROOT / "schedules" / "loading").glob("*.py"):
        used = {name.split(".")[1] for name in imports(path) if name.startswith("schedules.")}
        assert used <= {"loading", "units"}, path


def test_only_labels_are_made_of_a_regions_kind():
    readers = {
        path.stem for path, _ in modules() if re.search(r"(region|like|self)\.kind\b", path.read_text())
    }
    assert readers <= {"codec", "printer", "region", "compose", "splitting", "traits", "explain", "program"}


def test_nothing_before_fx_knows_of_graphs():
    for path, layer in modules():
        if LAYERS.index(layer) < LAYERS.index("fx"):
            assert not any(name.startswith("torch.fx") for name in imports(path)), path


def test_no_folder_is_crowded():
    packages = ("inductor_ext", "schedules", "benchmarks", "tests")
    sources = (path for package in packages for path in (ROOT / package).rglob("*.py"))
    [(folder, count)] = collections.Counter(path.parent for path in sources).most_common(1)
    assert count <= 20, folder


def test_schedules_need_neither_torch_nor_triton():
    for path in (ROOT / "schedules").rglob("*.py"):
        assert not {name.split(".")[0] for name in imports(path)} & {"torch", "triton", "inductor_ext"}, path


@pytest.mark.parametrize(
    ("package", "names"),
    [
        ("inductor_ext", ["SyncError", "check", "enable", "explain", "inductor_config"]),
        ("schedules", ["Matmul", "Tile", "predict_us"]),
    ],
)
def test_public_names(package, names):
    module = importlib.import_module(package)
    assert sorted(module.__all__) == names
    assert all(callable(getattr(module, name)) for name in names)
