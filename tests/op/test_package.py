"""What the package needs, what it loads, and how much memory the op holds."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import msa_dist
from msa_dist.kernels.flash_msa import published
from tests.cases import TORCH, Case, run_op
from tests.memory import peak_bytes

PACKAGE = Path(msa_dist.__file__).parent
OPTIONAL = (
    "cutlass",
    "datasets",
    "deepspeed",
    "flash_msa",
    "jsonargparse",
    "matplotlib",
    "peft",
    "transformers",
    "triton",
    "trl",
)

STEP = """
import sys, torch, msa_dist
q, k, v, index_q, index_k = (torch.randn(80, heads, 8, requires_grad=True) for heads in (4, 2, 2, 2, 1))
out, kl = msa_dist.msa_attention(q, k, v, index_q, index_k, topk=2, block_size=16)
(out.sum() + kl).backward()
assert all(x.grad.any() for x in (q, k, v, index_q, index_k))
"""
FEATURES = {
    "msa_dist.msa_attention(q, k, v, index_q, index_k, backend='triton')": "triton",
    "msa_dist.from_pretrained('folder')": "models",
    "msa_dist.prepare_trainer(None)": "models",
    "import msa_dist.cli; msa_dist.cli.main(['train'])": "train",
    "import msa_dist.cli; msa_dist.cli.main(['export', 'run', 'folder'])": "train",
    "import msa_dist.cli; msa_dist.cli.main(['eval'])": "train",
    "import msa_dist.cli; msa_dist.cli.main(['plan'])": "train",
    "import msa_dist.cli; msa_dist.cli.main(['tune'])": "triton",
}


def run_python(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def names_extra(message, extra):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    return extra in project["optional-dependencies"] and f"'{extra}' extra" in message


def test_the_op_loads_nothing_optional():
    assert run_python(f"{STEP}print(sorted(sys.modules.keys() & {OPTIONAL}))") == ["[]"]


def test_with_torch_alone_the_op_runs_and_each_feature_names_its_extra():
    messages = run_python(f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL}))
{STEP}
from msa_dist import *
for feature in {list(FEATURES)}:
    try:
        exec(feature)
    except (ImportError, SystemExit) as error:
        print(error)
""")
    for (feature, extra), message in zip(FEATURES.items(), messages, strict=True):
        assert names_extra(message, extra), f"{feature}: {message}"


@pytest.mark.parametrize(("backend", "extra"), [("cute", "cute"), ("flash_msa", "flash-msa")])
def test_an_optional_backend_names_its_extra(backend, extra, monkeypatch):
    published.load.cache_clear()
    monkeypatch.setitem(sys.modules, "cutlass", None)
    monkeypatch.setattr("importlib.metadata.Distribution.discover", lambda **_: iter(()))
    with pytest.raises(ImportError) as raised:
        msa_dist.msa_attention(*Case().inputs(TORCH), backend=backend)
    assert names_extra(str(raised.value), extra)


@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
def test_peak_memory_is_linear_in_the_length(dense):
    def peak(tokens):
        case = Case((0, tokens), heads=2, index_heads=1, dim=8, index_dim=8, block_size=128, topk=2)
        return peak_bytes(lambda: run_op(TORCH, case.inputs(TORCH), dense=dense, **case.settings))

    once, twice, ten_times = peak(512), peak(1024), peak(5120)
    # Tiles take a fixed amount, so compare what each further token costs.
    assert 0 < (ten_times - twice) / 8 <= 1.1 * (twice - once)


# From the top down: a part may import only those at its own depth or below.
ORDER = (
    "__main__ cli > doctor tune > train > evaluate plan > checkpoints > engines > experts > data > recipe > "
    "cluster > __init__ > integrations > models > nn > memory > op recurrent > parallel > kernels > "
    "reference errors exports scope torch_internals"
)
DEPTHS = {part: depth for depth, parts in enumerate(ORDER.split(">")) for part in parts.split()}


def depth(module):
    return DEPTHS[[*module.split("."), "__init__"][1]]


def imports_of(path):
    """Every module that the file imports anywhere, by its absolute name."""
    package = ".".join(path.parent.relative_to(PACKAGE.parent).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                exported = source == "msa_dist" and alias.name in [*msa_dist.__all__, "__version__"]
                yield source if exported else f"{source}.{alias.name}"


def test_imports_point_one_way():
    assert DEPTHS.keys() == {path.stem for path in PACKAGE.iterdir()} - {"__pycache__", "py"}
    upward = []
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        ours = [name for name in imports_of(path) if name.split(".")[0] == "msa_dist"]
        upward += [(module, name) for name in ours if depth(name) < depth(module)]
    assert upward == []


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions count too."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports_of(path)} - {module}
        for module, path in paths.items()
    }
    assert "msa_dist.models.overrides" in graph["msa_dist.models.conversion"]
    graphlib.TopologicalSorter(graph).prepare()  # raises with the circle


def test_kernels_know_nothing_of_other_ranks():
    for path in (PACKAGE / "kernels").rglob("*.py"):
        attributes = [
            node.attr for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)
        ]
        assert "distributed" not in attributes, path
        assert not any(name.startswith("torch.distributed") for name in imports_of(path)), path
