"""Judges PyTorch's ops against themselves on its OpInfo samples, forward and backward. Needs `expecttest`.

python benchmarks/any_function/opinfo.py [DTYPE] [SAMPLES_PER_OP] [NAME_REGEX]
"""

import random
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from scoring import make_scorer
from torch.testing._internal.common_methods_invocations import op_db

from opstudy import UsageError
from opstudy.core.device import resolve_device
from opstudy.core.precision import apply_study_settings

# Random, sparse, FFT and linalg ops, and those that return uninitialized memory or read outside a view.
EXCLUDED = re.compile(
    r"rand|normal$|normal\.|bernoulli|multinomial|dropout|uniform|cauchy|exponential|geometric|rrelu|fractional|"
    r"sparse|fft|stft|linalg|cholesky|svd|^lu|^qr|geqrf|ormqr|pinverse|pca_|logdet|triangular_solve|matrix_exp|"
    r"empty|resize|as_strided|jiterator"
)


def iter_samples(op: Any, dtype: torch.dtype, device: torch.device, count: int) -> Iterator[Any]:
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes(device.type)
    samples = list(op.sample_inputs(device, dtype, requires_grad=has_gradient))
    yield from random.Random(0).sample(samples, min(count, len(samples)))


def main(dtype_name: str = "float32", sample_count: str = "4", pattern: str = "") -> None:
    warnings.simplefilter("ignore")
    dtype, device, counts = getattr(torch, dtype_name), resolve_device(), Counter[str]()
    for op in op_db:
        name = op.full_name
        if EXCLUDED.search(name) or not re.search(pattern, name) or not op.supports_dtype(dtype, device.type):
            continue
        notes = {}
        for sample in iter_samples(op, dtype, device, int(sample_count)):
            try:
                with apply_study_settings("float32", device):
                    outcome = make_scorer(op.op, [sample.input, *sample.args], sample.kwargs, device)(op.op)
            except UsageError as error:
                counts["samples refused"] += 1
                notes["refused"] = str(error).replace("\n", " ")[-170:]
                continue
            counts["samples judged"] += 1
            counts["samples rejected by assert_close"] += not outcome.is_close
            if outcome.score > 1:
                counts["samples rejected"] += 1
                notes["rejected"] = f"{outcome.score:.3g} {outcome.failed_outputs} {sample.summary()[12:200]}"
        counts.update(["ops", *(f"ops {kind}" for kind in notes)])
        for kind, note in notes.items():
            print(f"{kind} {name}: {note}", flush=True)
    print(dict(sorted(counts.items())))


if __name__ == "__main__":
    main(*sys.argv[1:])
