"""Serves the status page, `/healthz` and `/metrics`."""

import hmac
import logging
import socket
import threading
from typing import Any

from flask import Flask, Response, abort, request, send_from_directory
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from waitress import create_server

from edge_tad.errors import ConfigError
from edge_tad.live.evidence import FOLDER
from edge_tad.live.metrics import registry_of
from edge_tad.live.site import DEFAULT_LISTEN, StatusTable, host_and_port, is_loopback
from edge_tad.live.station import Station
from edge_tad.outputs.overlay import jpeg, upright
from edge_tad.outputs.pages import page

_PICTURE_WIDTH, _LISTED = 640, 50
_MOST_BYTES = 16_384  # of a request's headers, and of its body
_HEADERS = {"X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY", "Cache-Control": "no-store"}


def serve(station: Station) -> str:
    """Returns the page's address."""
    listener = _listening(station.site.status)
    logging.getLogger("waitress").setLevel(logging.ERROR)
    limits = {"max_request_body_size": _MOST_BYTES, "max_request_header_size": _MOST_BYTES, "channel_timeout": 30}
    threading.Thread(target=create_server(_app(station), sockets=[listener], **limits).run, daemon=True).start()
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/"


def _listening(table: StatusTable) -> socket.socket:
    host, port = host_and_port(table.listen, host_and_port(DEFAULT_LISTEN, 0)[1])
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if "listen" not in table.model_fields_set:  # a second `watch` on this box
            return socket.create_server((host, 0))
        raise ConfigError(f"status.listen: {error.strerror}; choose another address") from None


def _app(station: Station) -> Flask:
    app, registry, token = Flask(__name__, static_folder=None), registry_of(station), station.site.status.token

    @app.before_request
    def admit() -> Response | None:
        if token is None:  # another site's page could reach us through a name that it points at this machine
            return None if is_loopback(_host_asked()) else Response("Use 127.0.0.1, or set a token.\n", 403)
        given = request.authorization and (request.authorization.token or request.authorization.password)
        if hmac.compare_digest((given or "").encode(), token.get_secret_value().encode()):
            return None
        return Response("Give the token as the password.\n", 401, {"WWW-Authenticate": 'Basic realm="edge-tad"'})

    @app.after_request
    def harden(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.get("/")
    def index() -> bytes:
        return page("status.html", site=station.site.name)

    @app.get("/state")
    def state() -> dict[str, Any]:
        cameras = [{"name": c.name, "kind": c.kind, "health": c.health, "score": c.score} for c in station.cameras]
        events = [
            each.record
            | {"mark": each.mark}
            | {f"has_{kind}": saved(each.record.get(kind)) for kind in ("snapshot", "clip")}
            for each in station.store.recent(_LISTED)
        ]
        return {"cameras": cameras, "events": events, "problems": station.problems}

    def saved(path: str | None) -> bool:
        return path is not None and (station.site.out / path).exists()

    @app.get("/cameras/<int:index>.jpg")
    def picture(index: int) -> Response:
        if index >= len(station.cameras) or (latest := station.cameras[index].capture.latest) is None:
            abort(404)
        return Response(jpeg(upright(latest.picture, _PICTURE_WIDTH)), mimetype="image/jpeg")

    @app.get(f"/{FOLDER}/<name>")
    def evidence(name: str) -> Response:
        return send_from_directory((station.site.out / FOLDER).absolute(), name)

    @app.put("/events/<event_id>/mark")
    def mark(event_id: str) -> tuple[str, int]:
        if request.data not in (b"true", b"false", b"null"):
            return "Send true, false or null.\n", 400
        return "", 204 if station.mark(event_id, request.get_json(force=True)) else 404

    @app.get("/healthz")
    def healthz() -> tuple[dict[str, Any], int]:
        problems = station.problems
        return {"ok": not problems, "problems": problems}, 503 if problems else 200

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), content_type=CONTENT_TYPE_LATEST)

    return app


def _host_asked() -> str:
    try:
        return host_and_port(request.host, 0)[0]
    except ValueError:
        return ""
