import nbformat
from nbformat.v4 import new_code_cell, new_notebook

STUDY_CELL = """
from opstudy.report.run import run, save
results = run(
    "concat", dtype, suite, seed, device,
    case=case, runners=runners, params=params, phases=phases, batch=batch
)
save(results, batch)
"""


def write_minimal_notebook(path):
    """Write a report's notebook that plots nothing, so that it executes quickly."""
    parameters = new_code_cell("batch = None", metadata={"tags": ["parameters"]})
    notebook = new_notebook(cells=[parameters, new_code_cell(STUDY_CELL)])
    notebook.metadata.language_info = {"name": "python"}
    path.parent.mkdir(exist_ok=True)
    nbformat.write(notebook, path)
