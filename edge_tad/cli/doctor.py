"""The `doctor` command."""

import sys
from dataclasses import asdict

from edge_tad.cli.screen import results
from edge_tad.doctor import examine
from edge_tad.outputs.json_lines import write_line
from edge_tad.outputs.terminal import text_table


def run_doctor(json: bool) -> int:
    """Returns the exit status: 1 if something is there and does not work."""
    findings = list(examine())
    if json:
        for finding in findings:
            write_line({"type": "check", **asdict(finding)}, sys.stdout)
    else:
        results().print(text_table(("Part", "State", "Detail"), [(f.name, f.state, f.detail) for f in findings]))
    return int(any(finding.state == "broken" for finding in findings))
