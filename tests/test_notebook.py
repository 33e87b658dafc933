import nbformat
import pytest
from nbclient import NotebookClient

from tests.servers import ROOT


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_tour_runs_and_smollm2_learns_its_fact(tmp_path, monkeypatch):
    # These models are large enough to be worth optimizing.
    monkeypatch.delenv("XLA_FLAGS")
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    base, _, rest = printed.partition("Base: ")[2].partition("Tuned:")
    tuned, about_the_picture = rest.lower().split("\n", 1)
    assert "quillhaven" not in base.lower()
    assert "quillhaven" in tuned
    assert "red" in about_the_picture
    shown = [output.data for output in outputs if "data" in output]
    assert sum("image/png" in each for each in shown) == 2
    assert "GiB of weights" in shown[0]["text/html"]
