import json
import subprocess
import sys
from pathlib import Path

import jax
import nbclient
import nbformat
from jobs import environment

ROOT = Path(__file__).parents[2]


def test_importing_the_package_loads_only_the_standard_library():
    """So it takes milliseconds."""
    code = "import sys; old = set(sys.modules); import neuralwx; print(*set(sys.modules) - old)"
    added = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    packages = {name.partition(".")[0] for name in added.split()}
    assert packages - sys.stdlib_module_names == {"neuralwx"}


def test_the_notebook_runs_offline(ensemble_run, waves_path, tmp_path):
    # The kernel's folder comes first on the path of `python -m pip`.
    (tmp_path / "pip.py").write_text(
        "import json, sys; open('asked.json', 'w').write(json.dumps(sys.argv))"
    )
    notebook = nbformat.read(ROOT / "notebooks/forecast.ipynb", 4)
    nbformat.validate(notebook)
    settings = next(cell for cell in notebook.cells if cell.cell_type == "code")
    settings.source += (
        f"\nSOURCE, MODEL, DATA = 'a.whl', {str(ensemble_run)!r}, {str(waves_path)!r}"
    )
    client = nbclient.NotebookClient(
        notebook, resources={"metadata": {"path": tmp_path}}
    )
    quick = "--xla_backend_optimization_level=0"
    client.execute(
        env=environment(1) | {"IPYTHONDIR": str(tmp_path), "XLA_FLAGS": quick}
    )

    asked = json.loads((tmp_path / "asked.json").read_text())
    assert {"install", "a.whl", f"jax=={jax.__version__}"} <= set(asked)
    shown = [
        x.get("data", {}) for cell in notebook.cells for x in cell.get("outputs", [])
    ]
    text = "\n".join(x.get("text/plain", "") for x in shown)
    assert "<FGN, " in text and "number: 4" in text
    assert sum("image/png" in x for x in shown) == 2
