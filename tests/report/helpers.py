"""Runs the report cells of a family's notebook in this process."""

import ast

import nbformat

from opstudy.rendering.markup import Html
from tests import REPOSITORY_ROOT


def run_report_cells(family, **parameters):
    """Execute the code cells that `opstudy run` executes. Return their variables and their HTML outputs."""
    variables, outputs = {}, []
    for cell in nbformat.read(REPOSITORY_ROOT / f"notebooks/{family}.ipynb", as_version=4).cells:
        tags = cell.metadata.get("tags", ())
        if cell.cell_type != "code" or "explore" in tags:
            continue
        module = ast.parse(cell.source)
        expression = module.body.pop().value if isinstance(module.body[-1], ast.Expr) else ast.Constant(None)
        exec(compile(module, family, "exec"), variables)
        if isinstance(output := eval(ast.unparse(expression), variables), Html):
            outputs.append(output.text)
        if "parameters" in tags:
            variables |= parameters
    return variables, "".join(outputs)
