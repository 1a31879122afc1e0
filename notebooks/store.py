"""Run the notebooks, and store their outputs: ``python notebooks/store.py [NOTEBOOK ...]``.

What differs from run to run or from machine to machine is left out, and pictures are kept small.
"""

import base64
import io
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

COLOURS = 256  # a palette, which takes a third of the bytes of true colour


def with_fewer_colours(png: str) -> str:
    picture, smaller = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB"), io.BytesIO()
    picture.quantize(COLOURS, Image.Quantize.MEDIANCUT).save(smaller, "PNG", optimize=True)
    return base64.b64encode(smaller.getvalue()).decode()


def store(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, record_timing=False, coalesce_streams=True).execute()
    notebook.metadata.language_info = {"name": "python"}
    for cell in notebook.cells:
        if cell.cell_type == "code":  # progress bars and warnings hold times and paths
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            if "image/png" in data:
                data["image/png"] = with_fewer_colours(data["image/png"])
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        store(Path(name))
