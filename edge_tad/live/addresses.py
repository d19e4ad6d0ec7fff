"""Tells what a source is, and keeps its password apart from all that is shown."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import quote, unquote

_SCHEMES = ("rtsp", "rtsps", "http", "https")
_URL = re.compile(r"([a-z][a-z0-9+]*)://(?:([^:/]*):(.*)@|([^:/]*)@)?([^/?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_SECRET = re.compile(r"(?i)((?:pass|pwd|token|key|secret|auth)\w*=).*")  # some cameras take it in the path


@dataclass(frozen=True)
class Url:
    scheme: str
    host: str  # with its port
    path: str = field(repr=False)
    username: str | None
    password: str | None = field(repr=False)

    @classmethod
    def parsed(cls, text: str) -> "Url | None":
        """A password may hold `@ : / #` as they are, or percent-encoded."""
        if not (match := _URL.fullmatch(text.strip())):
            return None
        scheme, named, password, alone, host, path = match.groups()
        username = named if alone is None else alone
        return cls(scheme.lower(), host, path, username and unquote(username), password and unquote(password))

    def __str__(self) -> str:
        path = _SECRET.sub(r"\1...", self.path.partition("?")[0])
        return f"{self.scheme}://{self.host}{path}"


@dataclass(frozen=True)
class Address:
    kind: Literal["network", "device", "gstreamer", "file"]
    target: str = field(repr=False)  # it may hold a password
    shown: str

    @classmethod
    def of(cls, source: str, folder: Path, username: str | None = None, password: str | None = None) -> "Address":
        """Raises ValueError, whose message holds nothing secret."""
        if (url := Url.parsed(source)) is not None:
            if url.scheme not in _SCHEMES or not url.host:
                raise ValueError(f"an address needs a host, and starts with one of {', '.join(_SCHEMES)}")
            parts = (username or url.username or "", password or url.password or "")
            login = ":".join(quote(part, safe="") for part in parts) + "@" if any(parts) else ""
            return cls("network", f"{url.scheme}://{login}{url.host}{url.path}", str(url))
        if source.isdecimal() or source.startswith(("/dev/video", "/dev/v4l/")):
            return cls("device", *[f"/dev/video{source}" if source.isdecimal() else source] * 2)
        if "!" in source and not _is_file(folder / source):
            return cls("gstreamer", source, "gstreamer")
        if not _is_file(folder / source):
            named = "it" if "@" in source or "=" in source else source
            raise ValueError(
                f"{named} is not a file, an rtsp:// or http:// address, a USB camera or a GStreamer pipeline"
            )
        return cls("file", str(folder / source), source)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a pipeline is too long for a file's name
        return False
