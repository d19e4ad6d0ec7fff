"""Recall against false alarms, and the ROC curve of frames."""

from collections.abc import Sequence

import numpy as np

from edge_tad.evaluation.cases import Case
from edge_tad.evaluation.report import BASELINES, Signal, recall_with
from edge_tad.outputs.plots import Line, Plot

_RATES = (0, 1, 2, 4, 8, 12, 20, 30, 45, 60)  # false alarms an hour
_ROC_POINTS = 200


def curves(cases: Sequence[Case]) -> list[Plot]:
    """Both are causal."""
    signals: dict[str, Signal] = {"the model": lambda trace: trace.scores, **BASELINES}
    hours, crashes = sum(case.negative_s for case in cases) / 3600, [case for case in cases if case.crash]
    if not (crashes and hours):
        return []
    recalls = [
        Line(name, _RATES, [100 * (recall_with(cases, signal, rate * hours) or 0) for rate in _RATES])
        for name, signal in signals.items()
    ]
    return [
        Plot("Recall, with each threshold picked after the fact", "false alarms an hour", "recall, %", recalls),
        Plot(
            "Frames of the crash clips",
            "normal frames flagged, %",
            "crash frames flagged, %",
            [_roc(*s, crashes) for s in signals.items()],
        ),
    ]


def _roc(name: str, signal: Signal, cases: Sequence[Case]) -> Line:
    scores = np.concatenate([signal(case.trace)[case.trace.valid] for case in cases])
    labels = np.concatenate([case.labels[case.trace.valid] for case in cases])
    flagged = [
        scores >= level
        for level in (np.inf, *np.quantile(scores if len(scores) else [0], np.linspace(1, 0, _ROC_POINTS)))
    ]
    normal, crash = ([100 * (each & side).sum() / max(side.sum(), 1) for each in flagged] for side in (~labels, labels))
    return Line(name, normal, crash)
