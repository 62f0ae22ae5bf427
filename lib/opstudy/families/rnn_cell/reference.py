"""The RNN cell in float64."""

from opstudy.core.noisy import MatmulAccumulator, Noisy
from opstudy.core.tensors import Tensors
from opstudy.families.batch_chunks import evaluate_in_chunks
from opstudy.families.rnn_cell.case import CellCase

ACTIVATIONS = {"tanh": Noisy.tanh, "relu": Noisy.relu, "identity": lambda a: a}


def compute_forward(case: CellCase, t: Tensors) -> Tensors:
    """y = activation(x·W_ihᵀ + b_ih + h·W_hhᵀ + b_hh)"""
    return Tensors(y=ACTIVATIONS[case.activation]((t.x @ t.w_ih.T + t.b_ih) + (t.h @ t.w_hh.T + t.b_hh)))


def compute_train(case: CellCase, t: Tensors) -> Tensors:
    """Return y and all gradients. `da` is the gradient of the pre-activation."""
    y, da = compute_forward(case, t).y, t.dy
    if case.activation == "tanh":
        da = t.dy * (1 - y * y)
    if case.activation == "relu":
        da = t.dy.where(~(t.closed.raw if hasattr(t, "closed") else y.raw <= 0))
    db_ih, db_hh = (MatmulAccumulator.sum_columns(da) if case.bias == "row" else da for _ in range(2))
    dw_ih, dw_hh = MatmulAccumulator(da.T, t.x), MatmulAccumulator(da.T, t.h)
    return Tensors(y=y, dx=da @ t.w_ih, dh=da @ t.w_hh, dw_ih=dw_ih, dw_hh=dw_hh, db_ih=db_ih, db_hh=db_hh)


def compute_reference(case: CellCase, t: Tensors, phase: str) -> Tensors:
    batched_names = ["x", "h", "y", "dx", "dh", "dy", "closed"]
    if case.bias == "batch":
        batched_names += ["b_ih", "b_hh", "db_ih", "db_hh"]
    formula = compute_forward if phase == "forward" else compute_train
    batch_axes, row_size = dict.fromkeys(batched_names, 0), case.input_size + case.state_size + case.hidden
    return evaluate_in_chunks(lambda chunk: formula(case, chunk), t, batch_axes, case.batch, row_size)


def get_relu_mask(case: CellCase, t: Tensors, outputs: Tensors) -> Tensors:
    """Return `closed`, the mask of the runner's y ≤ 0. Near zero, rounding makes either choice valid."""
    needs_mask = case.activation == "relu" and hasattr(outputs, "dx")
    return Tensors(closed=outputs.y <= 0) if needs_mask else Tensors()
