"""Sums up a recording."""

from collections import Counter

from edge_tad.events import Origin, Summary
from edge_tad.video.lookout import LONGEST_STEP_S

WARM_UP_S = 1.5  # at most; more time than this that was not judged is worth a mention


def summary_of(
    origin: Origin, camera: str, counts: Counter[str], judged_s: float, length_s: float, samples: int
) -> Summary:
    """`counts` are of its events, by type."""
    judged_s = min(judged_s, length_s)
    seconds = {"judged_s": judged_s, "not_judged_s": length_s - judged_s}
    label = _verdict(counts, judged_s, length_s, samples)
    summary = origin.event(
        "summary", 0.0, length_s, length_s, label=label, camera=camera, accidents=counts["accident"], **seconds
    )
    assert isinstance(summary, Summary)
    return summary


def _verdict(counts: Counter[str], judged_s: float, length_s: float, samples: int) -> str:
    """It says "no accident" only of a recording that was judged from its warm-up to its end."""
    whole = length_s - judged_s <= WARM_UP_S and not (counts["damage"] or counts["error"])
    blind = " and ".join(state for state in ("dark", "frozen") if counts[f"camera_{state}"])
    if found := counts["accident"]:
        verdict = f"{found} accident{'s' * (found > 1)}"
        return verdict if whole else f"{verdict} in the {judged_s:.1f} s that could be judged"
    if counts["carried over"]:
        return "an accident goes on from the file before"
    if judged_s > 0 and whole and not blind:
        return "no accident"
    if judged_s > 0:
        return f"only partly judged{f', the camera was {blind}' if blind else ''}: nothing found in {judged_s:.1f} s"
    if blind:
        return f"not judged: the camera was {blind}"
    if length_s <= WARM_UP_S:
        return "not judged: too short, it ends before the warm-up does"
    if samples * LONGEST_STEP_S < length_s:
        return f"not judged: it has fewer than {1 / LONGEST_STEP_S:.1f} frames a second"
    return "not judged: no stretch of clear, moving picture outlasts the warm-up"
