"""A loopback server with small files under the official names."""

import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from vqa.data import download


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data if isinstance(data, bytes) else json.dumps(data))
    return content.getvalue()


def official_files():
    files = {}
    for split, name in (("Train", "train2014"), ("Val", "val2014"), ("Test", "test2015")):
        asked = [{"question_id": n, "image_id": n, "question": "what color"} for n in range(4)]
        members = {f"v2_OpenEnded_mscoco_{name}_questions.json": {"questions": asked}}
        if split == "Test":
            members["v2_OpenEnded_mscoco_test-dev2015_questions.json"] = {"questions": asked[:2]}
        else:
            answers = [{"answer": "red"}] * 7 + [{"answer": "blue"}] * 3
            notes = [
                {"question_id": n, "answers": answers, "answer_type": "other"} for n in range(4)
            ]
            member = {f"v2_mscoco_{name}_annotations.json": {"annotations": notes}}
            files[f"v2_Annotations_{split}_mscoco.zip"] = zipped(member)
        files[f"v2_Questions_{split}_mscoco.zip"] = zipped(members)
        photos = {f"{name}/COCO_{name}_{n:012}.jpg": io.BytesIO() for n in range(4)}
        for photo in photos.values():
            Image.effect_noise((128, 128), 60).save(photo, "JPEG")
        files[f"{name}.zip"] = zipped({key: photo.getvalue() for key, photo in photos.items()})
    return files


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.server.busy:
            self.server.busy -= 1
            return self.send_error(503)
        content = self.server.files.get(self.path[1:])
        if content is None:
            return self.send_error(404)
        ranged = self.server.ranges and "Range" in self.headers
        start = int(self.headers["Range"][6:-1]) if ranged else 0
        self.send_response(206 if ranged else 200)
        self.send_header("Content-Length", len(content) - start)
        self.end_headers()
        return content[start:]

    def do_GET(self):
        content = self.do_HEAD()
        self.server.sent += len(part := content[: self.server.limit])  # Before a client can finish.
        self.wfile.write(part)
        if len(content) > self.server.limit:
            self.server.hang_up.wait(30)

    def log_message(self, *_):
        pass


def serve(monkeypatch):
    monkeypatch.setattr(download, "RETRY_SECONDS", (0,))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.ranges, server.limit, server.sent = official_files(), True, 10**9, 0
        server.hang_up, server.url = threading.Event(), f"http://127.0.0.1:{server.server_port}"
        server.hang_up.set()
        server.busy = 0
        for name in ("VQA", "COCO"):
            monkeypatch.setattr(download, name, server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.hang_up.set()
        server.shutdown()
