"""Fits the heads of the two built-in detectors to replays, and scores replays with them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edge_tad.alerts.head_fit import Bag, Prior, fit_head, fit_to_rows
from edge_tad.alerts.lifecycle import HOLD_S
from edge_tad.arrays import Array
from edge_tad.scorers.collision_course import WARNING_FEATURES
from edge_tad.scorers.heads import CALM, HELD_FEATURES, Candidates, LinearHead
from edge_tad.scorers.impact_features import AFTERMATH_FEATURES, Aftermath
from edge_tad.scorers.wreck_features import WRECK_FEATURES
from edge_tad.training.replays import Replay

Heads = Mapping[str, LinearHead]

_STAGED_WEIGHT = 0.4  # of an impact that was not filmed
# When a crash shows to each head, in seconds after the impact.
_SHOWS_S = {"wreck": (0.0, 4.5), "impact": (-0.3, 0.7), "aftermath": (0.0, 3.0), "warning": (-2.0, -0.5)}


@dataclass(frozen=True)
class Proposed:
    """All of a replay's candidates for one head."""

    rows: Array
    frames: Array  # of each row

    @classmethod
    def of(cls, runs: Iterable[Sequence[Candidates]]) -> "Proposed":
        """Each run's last candidates are decided on what was seen."""
        by_frame = [each for run in runs for each in (*run[:-1], run[-1].settled())]
        frames = np.arange(len(by_frame)).repeat([len(each.rows) for each in by_frame])
        return cls(np.concatenate([each.rows for each in by_frame]), frames)

    def strengths(self, head: LinearHead, frames: int) -> Array:
        strengths = np.full(frames, CALM)
        np.maximum.at(strengths, self.frames, head.weigh(self.rows))
        return strengths


def wrecks(replay: Replay) -> Proposed:
    is_dashcam = replay.clip.camera == "dashcam"
    return Proposed.of([each.wrecks if is_dashcam else each for each in run] for run in replay.runs)


def courses(replay: Replay) -> Proposed:
    return Proposed.of([each.courses for each in run] for run in replay.runs)


def aftermaths(replay: Replay, first_stage: LinearHead) -> Proposed:
    return Proposed.of(list(map(Aftermath(first_stage).step, (each.cues for each in run))) for run in replay.runs)


def bags(replays: Sequence[Replay], proposed: Sequence[Proposed], name: str) -> list[Bag]:
    """For the head of this name. Each of a scene's crashes counts for less, the more of them it has."""
    clips = {(each.clip.scene, each.clip.path) for each in replays if each.crash}
    crashes_in = Counter(scene for scene, _ in clips)
    found = []
    for replay, candidates in zip(replays, proposed, strict=True):
        stretches = np.where(replay.normal, replay.times_s // HOLD_S, -1)[candidates.frames]
        found += [Bag(candidates.rows[stretches == each], False) for each in np.unique(stretches[stretches >= 0])]
        if len(rows := candidates.rows[_crash_frames(replay, name)[candidates.frames]]):
            found.append(Bag(rows, True, crashes_in[replay.clip.scene] ** -0.5))
    return found


def _crash_frames(replay: Replay, name: str) -> Array:
    is_for_others = name == "wreck"
    return replay.around_impact(*_SHOWS_S[name]) & (replay.is_own != is_for_others)


def candidates_in(replay: Replay, heads: Heads) -> dict[str, Proposed]:
    """For each head that raises alerts."""
    if replay.clip.camera == "fixed":
        return {"wreck": wrecks(replay)}
    return {"aftermath": aftermaths(replay, heads["impact"]), "wreck": wrecks(replay), "warning": courses(replay)}


def strengths_in(replay: Replay, heads: Heads) -> dict[str, Array]:
    proposed = candidates_in(replay, heads)
    return {name: each.strengths(heads[name], len(replay.times_s)) for name, each in proposed.items()}


def fit_heads(replays: Sequence[Replay], wreck: LinearHead | None) -> dict[str, LinearHead]:
    """A dashcam takes the fixed camera's `wreck`: its own few crashes between others teach a worse one."""
    if wreck is None:
        return {"wreck": fit_wreck(replays)}
    impact = fit_impact(replays)
    aftermath = fit_aftermath(replays, [aftermaths(each, impact) for each in replays])
    return {"impact": impact, "aftermath": aftermath, "wreck": wreck, "warning": fit_warning(replays)}


def _prior(weights: Mapping[str, float], pull: float, lowest: float, hidden: float) -> Prior:
    start = np.array([HELD_FEATURES.get(name, weight) for name, weight in weights.items()])
    pulls = np.array([np.inf if name in HELD_FEATURES else pull for name in weights])
    return Prior(LinearHead(start, -2.0), pulls, lowest, hidden)


def fit_wreck(replays: Sequence[Replay], weight: float = 1.0, pull: float = 0.003) -> LinearHead:
    prior = _prior(dict.fromkeys(WRECK_FEATURES, weight), pull, lowest=0, hidden=0.02)
    return fit_head(bags(replays, [wrecks(each) for each in replays], "wreck"), prior)


def fit_impact(replays: Sequence[Replay], pull: float = 0.02) -> LinearHead:
    """The first stage, frame by frame. The seconds before a crash are the best negatives: they share its camera."""
    rows = []
    labels = []
    weights = []
    for replay in replays:
        shows_crash = _crash_frames(replay, "impact")
        used = shows_crash | (replay.normal & (np.arange(len(shows_crash)) % 2 == 0))
        rows.append(np.array([each.cues.row for run in replay.runs for each in run])[used])
        labels.append(shows_crash[used])
        crash_weight = 1.0 if replay.is_filmed else _STAGED_WEIGHT
        weights.append(np.where(shows_crash, crash_weight, 4.0 if replay.crash else 2.0)[used])
    features = np.concatenate(rows)
    prior = Prior(LinearHead(np.zeros(features.shape[1]), -4.0), pull * features.var(axis=0))
    return fit_to_rows(features, np.concatenate(labels), np.concatenate(weights), prior)


def fit_aftermath(replays: Sequence[Replay], proposed: Sequence[Proposed], pull: float = 0.01) -> LinearHead:
    prior = _prior(dict.fromkeys(AFTERMATH_FEATURES, 0.0) | {"impact": 1.0}, pull, lowest=-np.inf, hidden=0.05)
    return fit_head(bags(replays, proposed, "aftermath"), prior)


def fit_warning(replays: Sequence[Replay], pull: float = 0.001) -> LinearHead:
    prior = _prior(dict.fromkeys(WARNING_FEATURES.names, 0.9), pull, lowest=0, hidden=0.12)
    return fit_head(bags(replays, [courses(each) for each in replays], "warning"), prior)
