"""Real video from ../shared, and what recorders do to it."""

import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest

from edge_tad.apps.evaluation.datasets import read_clips, write_manifest
from edge_tad.training.splits import split, thinned
from edge_tad.video.camera_kind import kind_in
from edge_tad.video.video_file import open_video

CRASHES = ["fixed/crash/cctv_016.mp4", "dashcam/crash/dada_05_075.mp4"]
NORMAL = ["fixed/normal/motorway_f_01.mp4", "dashcam/normal/pie_08.mp4"]


@pytest.fixture(scope="module")
def faults(shared, ffmpeg, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    for name in CRASHES + NORMAL:
        clip = shared / "footage" / name
        if name in NORMAL:
            cut = ["ffmpeg", "-v", "error", "-i", clip, "-t", "6", "-crf", "18", clip := folder / Path(name).name]
            subprocess.run(cut, check=True)
        subprocess.run(["bash", shared / "make_faults.sh", clip, folder / name], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def all_clips(shared):
    return [clip for camera in ("fixed", "dashcam") for clip in read_clips(shared / f"footage/{camera}/manifest.csv")]


@pytest.fixture
def a_third(all_clips, tmp_path):
    """And every crash of a fixed camera, as a third of them is only six."""
    third = split(all_clips)[1]
    chosen = [clip for clip in all_clips if clip in third or (clip.camera == "fixed" and clip.crash)]
    write_manifest(chosen, tmp_path / "a_third.csv")
    return tmp_path / "a_third.csv"


def by_file(ran):
    found = defaultdict(lambda: defaultdict(list))
    for record in ran.records():
        found[Path(record["source"]).name][record["type"]].append(record)
    return found


@pytest.mark.parametrize("name", CRASHES)
def test_the_same_crash_is_found_however_it_was_recorded(command, shared, faults, name):
    (wanted,) = command("scan", shared / "footage" / name, "--json").records("accident")
    files = by_file(command("scan", faults / name / "same", "--json"))
    assert len(files) == 11
    for file, found in files.items():
        assert set(found) - {"collision_warning"} == {"accident", "summary"}, file
        (accident,) = found["accident"]
        assert accident["start_s"] == pytest.approx(wanted["start_s"], abs=0.3), file
        # The two tracks of this collision merge in some encodings, and the wreck must then stand for longer.
        leeway_s = 0.7 if name.startswith("fixed") else 0.3
        assert accident["alert_s"] == pytest.approx(wanted["alert_s"], abs=leeway_s), file


@pytest.mark.parametrize("name", NORMAL)
def test_changes_of_light_cuts_wind_and_gaps_raise_no_alarm(command, faults, name):
    ran = command("scan", faults / name / "quiet", "--json", "--camera", name.split("/")[0])
    assert (ran.status, len(ran.records("summary")), ran.records("accident")) == (0, 6, [])
    assert all(summary["judged_s"] > 2 for summary in ran.records("summary"))


@pytest.mark.parametrize("name", NORMAL)
def test_a_blind_camera_is_reported(command, faults, name):
    files = by_file(command("scan", faults / name / "blind", "--json"))
    for file, kind in (("black.mp4", "camera_dark"), ("frozen.mp4", "camera_frozen")):
        assert set(files[file]) == {kind, "summary"}
        assert files[file][kind][0]["start_s"] == pytest.approx(2, abs=0.3)
        assert files[file]["summary"][0]["not_judged_s"] > 29


@pytest.mark.parametrize("name", CRASHES + NORMAL)
def test_damage_is_reported_with_its_time_and_the_rest_is_scored(command, faults, name):
    files = by_file(command("scan", faults / name / "damaged", "--json"))
    assert len(files) == 3
    for file, found in files.items():
        (summary,) = found["summary"]
        assert 0 < found["damage"][0]["start_s"] <= summary["end_s"], file
        assert summary["judged_s"] > summary["end_s"] - 3, file
        assert name in CRASHES or not found["accident"], file


def test_claims_that_end_in_a_crash_give_the_events_that_each_gives_alone(command, shared, tmp_path):
    for number, clip in enumerate(sorted(shared.glob("footage/dashcam/crash/ccd_*.mp4"))[:8], 101):
        shutil.copy(clip, tmp_path / f"claim_{number}.mp4")
    for number, clip in enumerate(sorted(shared.glob("footage/fixed/normal/highway_a_0*.mp4"))[:2]):
        shutil.copy(clip, tmp_path / f"one_camera_{number}.mp4")
    alone = [record for path in sorted(tmp_path.glob("*.mp4")) for record in command("scan", path, "--json").records()]
    assert command("scan", tmp_path, "--json", "--jobs", 1).records() == alone


@pytest.mark.parametrize(("name", "cut_s"), [("dashcam/crash/dada_08_008.mp4", 2.9), ("fixed/crash/cctv_021.mp4", 4.2)])
def test_the_crash_is_found_in_folders_as_users_keep_them(command, shared, ffmpeg, tmp_path, name, cut_s):
    arguments = shared / "make_field_cases.sh", shared / "footage" / name, tmp_path / "cases", str(cut_s)
    subprocess.run(["bash", *arguments], check=True, capture_output=True)
    accidents = {"six_cameras": 1, "tracks": 1, "raw": 1, "bursts": 1, "unclosed": 1, "ptz": 0}
    found = {case: command("scan", tmp_path / "cases" / case, "--json", "--jobs", 1) for case in accidents}
    assert {case: len(ran.records("accident")) for case, ran in found.items()} == accidents
    assert len(found["ptz"].records("camera_moved")) == 4


def test_each_refused_file_gets_one_line(command, faults):
    ran = command("scan", faults / NORMAL[0] / "refused")
    causes = ["audio_only.mp4: it has no video", "empty.mp4: the file is empty", "no index", "page.mp4: it is not"]
    assert ran.status == 1
    assert all(cause in line for cause, line in zip(causes, ran.err.splitlines(), strict=True))


def test_most_crashes_are_caught_with_few_false_alarms_and_eval_says_that_they_were_fitted_on(command, a_third):
    """A guard against regressions. `benchmarks/builtin_accuracy.py` has the figures for unseen sources."""
    dashcam, fixed = command("eval", a_third, "--json").records()
    for found in (dashcam, fixed):
        assert found["fitted_on"]
        assert found["recall"]["value"] >= 0.6
        assert found["false_alarms"] <= 1
    assert dashcam["collision_warnings"]["in_time"] >= 2


def test_a_jam_that_creeps_as_one_is_not_a_pan(command, shared):
    jam = shared / "footage/varied/fixed/normal/underpass_jam_normal_01.mp4"
    assert command("scan", jam, "--json", "--camera", "fixed").records("camera_moved") == []


def test_the_kind_of_camera_is_nearly_always_recognised(all_clips):
    right = [kind_in(open_video(clip.path).read([(0, 20)]))[0] == clip.camera for clip in thinned(all_clips)]
    assert sum(right) / len(right) > 0.92


def test_yolox_finds_the_same_crash(command, shared):
    clip, yolox = shared / "footage" / CRASHES[0], shared / "models/yolox_nano.onnx"
    (own,) = command("scan", clip, "--json").records("accident")
    (found,) = command("scan", clip, "--json", "--detector", yolox).records("accident")
    assert found["start_s"] == pytest.approx(own["start_s"], abs=1)
    assert found["confidence"] != own["confidence"]
