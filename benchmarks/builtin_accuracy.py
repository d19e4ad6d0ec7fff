"""Accuracy of the built-in detectors' recipe on sources that it leaves out, with each threshold chosen inside its fold.

python benchmarks/builtin_accuracy.py MANIFEST... --work DIR    # as for `python -m edge_tad.training.builtin`
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import typer

from edge_tad.alerts.calibration import alert_times
from edge_tad.alerts.lifecycle import HOLD_S
from edge_tad.apps.evaluation.cases import Case, Trace
from edge_tad.apps.evaluation.report import Estimate, Report, report
from edge_tad.training.builtin import CAMERAS, Manifests, Work, accident_strengths, fitted, left_out_sources, replayed
from edge_tad.training.heads import Heads, strengths_in
from edge_tad.training.replays import AS_FILMED, SIMULATED, Replay
from edge_tad.training.splits import training_clips

LEAST_OF_A_SOURCE = 5  # crashes; smaller sources are pooled
Judged = Sequence[tuple[Replay, Case]]


def main(manifests: Manifests, work: Work) -> None:
    clips = training_clips(manifests)
    wreck = None
    for camera in CAMERAS:
        found = replayed(clips, camera, work)
        judged = []
        for fitting, testing in left_out_sources(found):
            heads = fitted(fitting, wreck).heads
            judged += [(each, case_of(each, heads)) for each in testing]
        filmed = [(each, case) for each, case in judged if each.take == AS_FILMED]
        print(f"\n{camera}: crashes caught | false alarms an hour | median delay")
        for name, chosen in groups(filmed).items():
            print(f"{name}: {summary(report(chosen, 'causal'))}")
        print(f"with the altered takes: {summary(report([case for _, case in judged], 'causal'))}")
        print_details(report([case for _, case in filmed], "causal"))
        if camera == "fixed":
            heads = fitted(found).heads
            drawn = [case_of(each, heads) for each in found if each.clip.source == SIMULATED]
            print(f"drawn junctions, which it was fitted on: {summary(report(drawn, 'causal'))}")
            wreck = heads["wreck"]


def case_of(replay: Replay, heads: Heads) -> Case:
    by_head = strengths_in(replay, heads)
    times_s = replay.times_s
    strengths = accident_strengths(by_head)
    warnings = by_head.get("warning", np.full(len(times_s), -1.0))
    for accident_s in times_s[strengths >= 0]:
        warnings[(times_s >= accident_s) & (times_s <= accident_s + HOLD_S)] = -1
    alerts_s, warnings_s = (alert_times((times_s, each), 0) for each in (strengths, warnings))
    valid = np.ones(len(times_s), bool)
    trace = Trace(times_s, strengths, valid, strengths, strengths, replay.differences, alerts_s, times_s, warnings_s)
    name = replay.clip.path.stem if replay.take == AS_FILMED else f"{replay.clip.path.stem} {id(replay)}"
    return Case(name, replay.clip.scene, replay.crash, trace, replay.is_own)


def groups(filmed: Judged) -> dict[str, list[Case]]:
    crashes = defaultdict(int)
    for each, _ in filmed:
        crashes[each.clip.source] += each.crash is not None
    rules: dict[str, Callable[[Replay], bool]] = {"all": lambda each: True}
    if filmed[0][0].clip.camera == "dashcam":
        rules["its own crashes"] = lambda each: each.is_own
        rules["between others"] = lambda each: each.crash is not None and not each.is_own
    for source in sorted(source for source, count in crashes.items() if count >= LEAST_OF_A_SOURCE):
        rules[source] = lambda each, source=source: each.clip.source == source
    rules["all other sources"] = lambda each: crashes[each.clip.source] < LEAST_OF_A_SOURCE
    rules["varied"] = lambda each: "varied" in each.clip.path.parts
    return {name: [case for each, case in filmed if rule(each)] for name, rule in rules.items()}


def summary(found: Report) -> str:
    return (
        f"{found.caught} of {found.crashes}, {worded(found.recall, 100)} % | "
        f"{found.false_alarms} in {found.negative_hours * 60:.1f} min, {worded(found.false_alarms_per_hour)} | "
        f"{worded(found.median_delay_s)} s"
    )


def print_details(found: Report) -> None:
    for name, ranking in {"the detector": found, **found.baselines}.items():
        print(f"{name}: frame AUC {worded(ranking.frame_auc, 100)}, recall by false alarms an hour {ranking.recall_at}")
    print(found.collision_warnings or "no warnings")
    print("missed:", *found.missed)
    print("false alarms:", found.false_alarms_at)


def worded(estimate: Estimate | None, scale: float = 1) -> str:
    if estimate is None or estimate.low is None or estimate.high is None:
        return "-"
    return f"{estimate.value * scale:.1f} ({estimate.low * scale:.1f} to {estimate.high * scale:.1f})"


if __name__ == "__main__":
    typer.run(main)
