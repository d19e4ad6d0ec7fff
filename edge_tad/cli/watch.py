"""The `watch` command."""

import signal
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from edge_tad.cli.extras import needing
from edge_tad.errors import ConfigError
from edge_tad.live.addresses import Address
from edge_tad.live.site import Site
from edge_tad.live.site_file import checked_site, read_site
from edge_tad.live.station import Station
from edge_tad.live.status import serve
from edge_tad.live.store import Record
from edge_tad.outputs.json_lines import write_line
from edge_tad.outputs.terminal import detail_of, printable


def site_of(source: str, camera: dict[str, Any], given: dict[str, Any]) -> Site:
    """`camera` describes a single source. `given` takes the place of a site file's own keys."""
    if source.lower().endswith(".toml") and "://" not in source:
        return read_site(Path(source)).model_copy(update=given)
    try:
        name = Address.of(source, Path()).shown[-100:]
    except ValueError as error:
        raise ConfigError(error) from None
    return checked_site({"camera": [{"name": name, "source": source, **camera}], **given}, Path())


def run_watch(site: Site, json: bool) -> int:
    """Returns the exit status."""
    with ExitStack() as stack:
        with needing("can"):
            station = Station(site, (lambda record: write_line(record, sys.stdout)) if json else _show, stack)
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: station.stop.set()))
        page = f" The status page is at {serve(station)}" if site.status.enabled else ""
        print(f"Events go to {printable(site.out)}.{page}", file=sys.stderr, flush=True)
        return int(not station.run())


def _show(record: Record) -> None:
    detail = detail_of(record["risk"], record["confidence"], record["label"])
    ended = record["end_s"] is not None and record["end_s"] > record["alert_s"]
    line = (
        f"{record['end_utc'] or record['alert_utc']}  {record['source']}  {record['type']}{' ended' * ended}: {detail}"
    )
    print(printable(line), flush=True)
