"""The reports of `scan` and `eval`."""

import csv
import json

import av
import cv2
import numpy as np
import pytest
from filming import HOSTILE, encode, junction

from edge_tad.alerts.lifecycle import risk_of
from edge_tad.apps.scan.report import Report
from edge_tad.apps.scan.results import FileResult
from edge_tad.apps.scan.segments import Options
from edge_tad.events import Event, Summary
from edge_tad.outputs.folder import OutputFolder
from edge_tad.outputs.formats import clock
from edge_tad.video.recordings import VideoTrack

WIDTHS = (1280, 390)


def test_the_report_ranks_events_plays_clips_and_lists_what_was_not_judged(report, browser, closing):
    (out, ran), page, fetched = report, closing(browser.new_page()), []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("pageerror", lambda error: fetched.append(str(error)))
    page.goto((out / "index.html").as_uri())
    ranked = sorted(ran.records("accident"), key=lambda event: -event["confidence"])
    assert page.title().startswith("2 accidents in 5 recordings") and ran.status == 1
    for heading, event in zip(page.locator("#cards h3").all_text_contents(), ranked, strict=True):
        assert heading.endswith(event["source"])
    page.evaluate("document.querySelectorAll('video').forEach(video => video.play())")
    page.wait_for_function("[...document.querySelectorAll('video')].every(video => video.currentTime > 0.2)")
    page.wait_for_function("[...document.images].every(image => image.naturalWidth > 100)")
    gaps = page.locator("#gaps").inner_text()
    assert "dark or blank" in gaps and "0:02.5" in gaps and "not a video file" in gaps
    assert all(url.startswith(("file:", "data:")) for url in fetched)


def test_the_picture_of_where_it_looked_is_lit_at_the_event(report):
    out, ran = report
    (event,) = (each for each in ran.records("accident") if each["box_xyxy"])
    looked, plain = (cv2.imread(str(out / f"media/{event['id']}{kind}.jpg"), 0) for kind in ("-looked", ""))
    gain = cv2.blur(looked, (15, 15)) / (cv2.blur(plain, (15, 15)) + 20.0)
    row, column = np.divide(np.unravel_index(gain.argmax(), gain.shape), gain.shape)
    left, top, right, bottom = event["box_xyxy"]
    assert left < column < right and top < row < bottom


def test_the_spreadsheet_and_the_json_hold_the_same_events_and_names_stay_text(
    report, command, card, tmp_path, monkeypatch
):
    out, ran = report
    with (out / "events.csv").open(encoding="utf-8-sig") as file:
        assert [row["id"] for row in csv.DictReader(file)] == [record["id"] for record in ran.records()]
    assert (out / "events.jsonl").read_text() == ran.out
    monkeypatch.chdir(card)
    command("scan", HOSTILE, "--out", tmp_path)
    with (tmp_path / "events.csv").open(encoding="utf-8-sig") as file:
        assert {row["source"] for row in csv.DictReader(file)} == {f"'{HOSTILE}"}


def test_the_annotated_video_has_every_frame_and_marks_the_crash(report):
    (path,) = (report[0] / "annotated").glob("_cmd*.mp4")
    with av.open(str(path)) as video:
        frames = [frame.to_ndarray(format="bgr24").astype(int) for frame in video.decode(video=0)]
    red = [np.sum(frame[:18, :, 2] > frame[:18, :, 1] + 100) for frame in frames]
    assert len(frames) == len(junction()) and not any(red[:55]) and max(red) > 500


def test_the_annotated_video_shows_the_zones(command, tmp_path):
    video = encode(tmp_path / "a.mp4", junction(False)[:12])
    zones = "--camera", "fixed", "--watch-zone", "0.5,0.2,0.9,0.9", "--ignore-zone", "0,0.5,0.25,1"
    command("scan", video, *zones, "--out", tmp_path / "out", "--annotate")
    with av.open(str(next(tmp_path.glob("out/annotated/*.mp4")))) as annotated:
        gain = next(annotated.decode(video=0)).to_ndarray(format="bgr24") / junction(False)[0].clip(1)
    assert gain[170:250, 20:100].mean() == pytest.approx(0.5, abs=0.1)
    assert gain[80:200, 280:440].mean() == pytest.approx(1, abs=0.1) and gain[80:200, 256, 1].mean() > 1.3


def written(out, events):
    """A report of one file for each event, which is given as its file's name, its type and its confidence."""
    report = Report(out, annotate=False, options=Options())
    for number, (name, kind, confidence) in enumerate(events):
        event = Event(kind, str(number), name, 4, 5, 6, confidence, confidence and risk_of(confidence))
        summary = Summary("summary", "", name, 0, 9, 9, camera="dashcam", judged_s=9, not_judged_s=0, accidents=1)
        report.add(FileResult(VideoTrack(out.path / name), name, events=[event], summary=summary))
    return report.write("events.jsonl").as_uri()


def test_five_thousand_events_are_paged_and_can_be_searched(browser, closing, tmp_path):
    events = [(f"{number}.mp4", "accident", 0.5 + (number == 4999) / 4) for number in range(5000)]
    page = closing(browser.new_page())
    page.goto(written(closing(OutputFolder(tmp_path, "scan")), events))
    assert page.locator("*").count() < 2500 and page.locator("#cards h3").first.inner_text().endswith(" 4999.mp4")
    page.locator("#cards-pager").get_by_text("Next").click()
    assert page.locator("#cards-pager span").inner_text() == "25 to 48 of 5000"
    page.keyboard.press("k")
    assert page.locator("#cards [aria-current] h3").inner_text().endswith(" 22.mp4")
    page.get_by_role("searchbox").fill("1234.")
    assert page.locator("#cards article").count() == page.locator("#files tr").count() == 1


@pytest.mark.parametrize("width", WIDTHS)
def test_name_type_and_risk_are_filtered_apart_and_any_space_is_a_space(browser, closing, tmp_path, width):
    spaced = "at 9.41\N{NARROW NO-BREAK SPACE}AM\N{IDEOGRAPHIC SPACE}.mp4"
    events = [("highway.mp4", "accident", 0.6), (spaced, "accident", 0.9), ("accident.mp4", "wrong_way", None)]
    page = closing(browser.new_page(viewport={"width": width, "height": 800}))
    page.goto(written(closing(OutputFolder(tmp_path, "scan")), events))

    def found(name="", kind="Any", risk="Any"):
        page.get_by_role("searchbox").fill(name)
        page.select_option("[name=type]", label=kind)
        page.select_option("[name=risk]", label=risk)
        return [heading.partition(" in ")[2] for heading in page.locator("#cards h3").all_text_contents()]

    assert found(risk="High") == found("41 am") == [spaced]
    assert found("high") == found(kind="Accident", risk="Low") == ["highway.mp4"]
    assert found("accident") == found(kind="Wrong way") == ["accident.mp4"]
    page.get_by_text("Play the alert").click()
    page.get_by_text("The clip is missing").wait_for()


def check_readable(page):
    """The page is no wider than the screen, and no short word in a table is broken."""
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    broken = page.evaluate("""[...document.querySelectorAll("th, td")].flatMap(({ firstChild: text }) =>
        [...(text?.data ?? "").matchAll(/(?<!\\S)[\\w.:]{2,14}(?!\\S)/g)].filter((word) => {
            const range = new Range();
            range.setStart(text, word.index), range.setEnd(text, word.index + word[0].length);
            return range.getClientRects().length > 1;
        }).map(String))""")
    assert broken == []


@pytest.mark.parametrize("width", WIDTHS)
def test_the_report_is_readable_and_its_clip_and_plot_show_the_alert(report, browser, closing, width):
    page = closing(browser.new_page(viewport={"width": width, "height": 800}))
    page.goto((report[0] / "index.html").as_uri())
    check_readable(page)
    for card in page.locator("#cards article").all():
        event = card.evaluate("card => card.event")
        with av.open(str(report[0] / event["clip"])) as clip:
            edges = {frame.time: frame.to_ndarray(format="rgb24")[-2, 50:-50].mean(0) for frame in clip.decode(video=0)}
        first_red_s = min(time_s for time_s, (red, green, _) in edges.items() if red > green + 100)
        alert_s = event["alert_s"] - event["clip_from_s"]
        assert first_red_s == pytest.approx(alert_s, abs=0.11)
        card.locator("video").evaluate(f"video => (video.load(), video.currentTime = {alert_s})")
        mark, playhead = (card.locator(selector) for selector in ("line.alert", ".playhead[x]"))
        assert float(playhead.get_attribute("x")) == pytest.approx(float(mark.get_attribute("x1")), abs=6)
        assert card.locator("text.alert").text_content() == f"alert {clock(event['alert_s'])}"


@pytest.mark.parametrize("width", WIDTHS)
def test_the_bench_page_opens_with_a_verdict(command, browser, closing, tmp_path, width):
    for backend, p99_ms in (("openvino", 31), ("onnxruntime", 90)):
        times = {"median_ms": 20, "p99_ms": p99_ms}
        run = {"type": "bench", "model": "fixed", "backend": backend, "video": "/data/" + "junction_" * 9, "frames": 3}
        run |= {"total": times, "stages": {"decode": times}, "deadline_ms": 80, "deadline_met": p99_ms < 80}
        (tmp_path / f"{p99_ms}.json").write_text(json.dumps(run | {"cameras": 4}))
    command("bench", tmp_path / "31.json", tmp_path / "90.json", "--out", tmp_path)
    page = closing(browser.new_page(viewport={"width": width, "height": 800}))
    page.goto((tmp_path / "bench.html").as_uri())
    met, missed = page.locator("h1 ~ p").all_inner_texts()
    assert "openvino Meets the deadline" in met and "4 such cameras" in met
    assert "onnxruntime Misses the deadline" in missed and "90.0 ms, against 80 ms" in missed
    check_readable(page)


def test_eval_reports_its_curves_and_its_worst_mistakes(command, clips, browser, closing, tmp_path):
    rows = [f"{clips}/drive_calm.mp4,dashcam,crash,a,40,40,50", f"{clips}/drive_crash.mp4,dashcam,normal,b,,,"]
    (tmp_path / "m.csv").write_text("\n".join(["file,camera,kind,scene,start_frame,impact_frame,end_frame", *rows]))
    ran = command("eval", tmp_path / "m.csv", "--out", tmp_path / "out", "--json")
    assert json.loads(ran.out)["caught"] == 0
    page = closing(browser.new_page())
    page.goto((tmp_path / "out/index.html").as_uri())
    assert [text.split(" at ")[0] for text in page.locator("#cards h3").all_text_contents()] == [
        "Missed",
        "False alarm",
    ]
    assert page.locator(".plots polyline").count() == 8
    assert [text.split()[0] for text in page.locator("text.alert").all_text_contents()] == ["impact", "alert"]
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 800})
        check_readable(page)
    page.evaluate("document.querySelector('video').play()")
    page.wait_for_function("document.querySelector('video').currentTime > 0.2")


def test_the_accuracy_page_says_which_clips_could_not_be_read(command, clips, tmp_path):
    rows = [f"{clips}/drive_crash.mp4,dashcam,crash,a,40,40,50", "gone.mp4,dashcam,crash,b,40,40,50"]
    (tmp_path / "m.csv").write_text("\n".join(["file,camera,kind,scene,start_frame,impact_frame,end_frame", *rows]))
    assert command("eval", tmp_path / "m.csv", "--out", tmp_path / "out").status == 1
    page = (tmp_path / "out/index.html").read_text()
    assert page.index("1 of 2 clips could not be read") < page.index("gone.mp4") < page.index("Recall")
