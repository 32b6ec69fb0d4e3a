"""A server on this machine that stands in for the hosts of POPE and COCO."""

import hashlib
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from conftest import write_coco

from ictlens import build_questions
from ictlens.core.files import digest
from ictlens.data import download
from ictlens.data.fetch import fetch
from ictlens.data.sources import REPOPE, SUBSETS, Sources


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, start = self.server, int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.log.append((self.path, start))
        fault = server.faults[self.path].pop(0) if server.faults.get(self.path) else None
        if self.path not in server.files or fault == "busy":
            return self.send_error(503 if fault else 404)
        start = 0 if fault == "no ranges" else start
        body = server.files[self.path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write({"cut": body[: len(body) // 2], "garbled": body[::-1]}.get(fault, body))

    def log_message(self, *_):
        pass


def serve(tmp_path, monkeypatch):
    """Twenty COCO photos, of which the questions name nine, and three GQA photos in a folder."""
    monkeypatch.setattr(download, "_WAITS", (0, 0, 0))
    coco = write_coco(tmp_path / "coco", 20, seed=2, name="COCO_val2014_{:012}.jpg")
    gqa = write_coco(tmp_path / "gqa", 3, seed=3, name="{}.jpg")
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
        files.write(tmp_path / "coco" / "instances.json", "annotations/instances_val2014.json")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.log, server.faults, root = [], {}, f"http://127.0.0.1:{server.server_port}"
    server.files = {f"/val2014/{photo.image.name}": photo.image.read_bytes() for photo in coco}
    server.files["/annotations/annotations_trainval2014.zip"] = archive.getvalue()
    server.sources = Sources(root, root, hashlib.sha256(archive.getvalue()).hexdigest(), {}, root)
    for subset in SUBSETS:
        source, _, sampling = subset.split("_")
        questions = build_questions({"coco": coco[:8], "aokvqa": coco[6:9], "gqa": gqa}[source], sampling=sampling)
        rows = [question.row(question.image.name) for question in questions]
        if subset in REPOPE:  # it drops some questions, and corrects some labels
            rows = [rows[0] | {"label": "no"}, *rows[1:-1]]
        server.files[server.sources.questions(subset).removeprefix(root)] = json.dumps(rows).encode()
        server.sources.question_digests[subset] = digest([[row["image"], row["text"], row["label"]] for row in rows])
    options = {"gqa": tmp_path / "gqa" / "images", "fit_photos": 8, "sources": server.sources, "progress": False}
    server.fetch = lambda **changes: fetch(tmp_path / "data", **options | changes)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
