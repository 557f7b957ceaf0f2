"""Known answers of the scorers, through the files and the compiled kernel that real rows take."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from enginecompare.base.errors import InputError
from enginecompare.base.known_answer import KnownAnswer
from enginecompare.base.windows import Array, Window
from enginecompare.blocks.precision.row_writer import write_reference_rows, write_tensors
from enginecompare.blocks.precision.scored_panel import Series
from enginecompare.blocks.precision.scoring import WindowScorer
from enginecompare.layouts.fidelity import mcnemar_p
from enginecompare.protocol.panels import TEACHER, PanelKind

_WINDOW = Window("w", np.array([0, 1]), np.array([0]))
_LN_3 = math.log(3)
_BASE_KL = math.log(4 / 3) / 2
_FLOAT32_ROUNDING = 1e-7
# Cut to id 2 and the rest, these are (1/2, 1/2) and (3/4, 1/4), though the rests differ inside.
_COARSE = np.log([0.3, 0.2, 0.5]), np.log([0.05, 0.2, 0.75])
# Wide enough for whole tiles, vector lanes and a remainder.
_WIDE = (8 * np.sin(np.outer([1, 1.0001], np.arange(5003)))).astype(np.float32)

Row = Sequence[float] | Array


def _score(teacher: Row, arm: Row, column: str = "kl", kind: PanelKind = "teacher", top_k: int | None = None) -> float:
    """One row, stored as float32; a reference keeps one entry."""
    series, vocab = Series(TEACHER, "arm"), len(teacher)
    with tempfile.TemporaryDirectory() as folder:
        files = {label: Path(folder, label) for label in series}
        for label, row in zip(series, (teacher, arm), strict=True):
            write_tensors(files[label], {"logits": ("F32", np.array([row])), "rows": ("I32", _WINDOW.rows)}, {})
        if kind == "reference":
            write_reference_rows(files[TEACHER], _WINDOW, [np.array([teacher], np.float64)], 1, vocab)
        return float(WindowScorer(kind, vocab, top_k).score(_WINDOW, [series], files)[series].columns[column][0])


def _refusal(arm: Row) -> str | None:
    try:
        _score([0, 0], arm)
    except InputError as error:
        return str(error)
    return None


def _gap_to_scipy() -> float:
    teacher, arm = log_softmax(_WIDE.astype(np.float64), axis=1)
    return _score(*_WIDE) - float(np.exp(teacher) @ (teacher - arm))


CHECKS = (
    KnownAnswer("KL runs from the teacher to the arm", lambda: _score([0, 0], [0, _LN_3]), _BASE_KL, _FLOAT32_ROUNDING),
    KnownAnswer("a wide row agrees with scipy", _gap_to_scipy, 0.0, 1e-12),
    KnownAnswer("equal rows give exactly 0", lambda: _score(_WIDE[0], _WIDE[0]), 0.0),
    KnownAnswer("large logits lose nothing", lambda: _score([1000, 1000], [1000, 1000 + 2**-10]), 2.0**-23, 1e-13),
    KnownAnswer("padding is cut first", lambda: _score([0, 0], [0, _LN_3, 9, 9]), _BASE_KL, _FLOAT32_ROUNDING),
    KnownAnswer("NLL is not clipped", lambda: _score([0, -20], [0, -20], "nll"), 20.0, 1e-8),
    KnownAnswer("ties go to the lower id", lambda: [_score([1, 1], arm, "top1") for arm in ([1, 0], [0, 1])], [1, 0]),
    KnownAnswer("the teacher rules a token out", lambda: _score([0, -math.inf], [0, 0]), math.log(2), 1e-15),
    KnownAnswer("the arm rules a token out", lambda: _score([0, 0], [0, -math.inf]), math.inf),
    KnownAnswer("NaN is refused", lambda: _refusal([0, math.nan]), "Arm arm, window w, row 0: it holds NaN."),
    KnownAnswer("a reference's top and tail", lambda: _score(*_COARSE, kind="reference"), _BASE_KL, _FLOAT32_ROUNDING),
    KnownAnswer(
        "two arms' shared top and rest", lambda: _score(*_COARSE, kind="pair", top_k=1), _BASE_KL, _FLOAT32_ROUNDING
    ),
    KnownAnswer(
        "reverse KL and Jensen-Shannon",
        lambda: [_score([0, 0], [0, _LN_3], column, "pair") for column in ("kl_ba", "js")],
        [0.130812, 0.033822],
        1e-6,
    ),
    KnownAnswer("a published McNemar test", lambda: mcnemar_p(331, 254), 0.001676758577949361, 1e-15),
)
