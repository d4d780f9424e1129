import hashlib
import io
import json
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import contents, wait_for
from PIL import Image

from vqa.data import download
from vqa.data.prepared import PreparedSet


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
        self.server.sent += self.wfile.write(content[: self.server.limit])
        if len(content) > self.server.limit:
            self.server.hang_up.wait(30)

    def log_message(self, *_):
        pass


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(download, "RETRY_SECONDS", (0,))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.ranges, server.limit, server.sent = official_files(), True, 10**9, 0
        server.hang_up, server.url = threading.Event(), f"http://127.0.0.1:{server.server_port}"
        server.hang_up.set()
        for name in ("VQA", "COCO"):
            monkeypatch.setattr(download, name, server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.hang_up.set()
        server.shutdown()


def zips(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.zip")}


def test_from_nothing_to_a_leaderboard_file(cli, site, vision_model, train_command, tmp_path):
    raw, data, run, results = (tmp_path / name for name in ("raw", "set", "run", "results.json"))
    assert cli("download", "--out", raw, "--mirror", site.url)[0] == 0
    assert cli("prepare", raw, "--out", data, "--regions", vision_model)[0] == 0
    sizes = {split: len(part) for split, part in PreparedSet.open(data).splits.items()}
    assert sizes == {"train": 4, "val": 4, "test": 4, "test-dev": 2}
    flags = ["--data", data, *train_command[3:], "--train-on", "train", "val", "--epochs", 2]
    assert cli("train", *flags, "--out", run)[0] == 0
    status, _, message = cli("predict", run, "--split", "test-dev", "--out", results)
    assert status == 0 and "447,793" in message
    assert [item["question_id"] for item in json.loads(results.read_text())] == [0, 1, 2, 3]
    assert "--overwrite" in cli("predict", run, "--out", results)[2]

    assert cli("predict", run, "--split", "val", "--out", results, "--overwrite")[0] == 0
    assert cli("download", "--out", raw, "--mirror", site.url, "--unpack")[0] == 0
    notes = raw / "v2_mscoco_val2014_annotations.json"
    scored = json.loads(cli("score", "--annotations", notes, "--results", results, "--json")[1])
    evaluated = json.loads(cli("evaluate", run, "--split", "val", "--json")[1])
    assert all(scored[name] == evaluated[name] for name in ("overall", "perAnswerType"))
    for path in raw.glob("*.zip"):
        path.unlink()
    assert cli("prepare", raw, "--out", tmp_path / "again", "--regions", vision_model)[0] == 0
    assert contents(tmp_path / "again") == contents(data)


def test_dropped_connections_resume_without_fetching_a_byte_twice(cli, site, tmp_path):
    site.limit = 9000
    assert cli("download", "--out", tmp_path, "--mirror", site.url)[0] == 0
    assert zips(tmp_path) == site.files and site.sent == sum(map(len, site.files.values()))


def test_a_server_without_ranges_ends_in_a_message_and_then_starts_over(cli, site, tmp_path):
    site.limit, site.ranges = 9000, False
    status, _, error = cli("download", "--out", tmp_path, "--mirror", site.url)
    assert status == 1 and "stopped at 9,000 of" in error
    site.limit = 10**9
    assert cli("download", "--out", tmp_path, "--mirror", site.url)[0] == 0
    assert zips(tmp_path) == site.files


def test_a_killed_download_goes_on(cli, spawn, site, tmp_path):
    site.limit, part = 20_000, tmp_path / "train2014.zip.part"
    site.hang_up.clear()
    process = spawn("download", "--out", tmp_path, "--mirror", site.url)
    wait_for(lambda: part.exists() and part.stat().st_size, process)
    process.kill()
    process.join()
    assert "train2014.zip" not in zips(tmp_path)
    site.hang_up.set()
    assert cli("download", "--out", tmp_path, "--mirror", site.url)[0] == 0
    assert zips(tmp_path) == site.files


def test_a_damaged_file_is_caught_by_its_hash_or_its_checksums(cli, site, tmp_path, monkeypatch):
    command = ["download", "--out", tmp_path, "--splits", "test"]
    assert "arrived damaged" in cli(*command)[2]  # Ours is not the published file.
    digest = hashlib.sha256(site.files["v2_Questions_Test_mscoco.zip"]).hexdigest()
    monkeypatch.setitem(download.SHA256, "v2_Questions_Test", digest)
    photos = site.files["test2015.zip"]
    site.files["test2015.zip"] = photos[:999] + bytes([photos[999] ^ 1]) + photos[1000:]
    assert "test2015.zip arrived damaged" in cli(*command)[2]
    assert list(zips(tmp_path)) == ["v2_Questions_Test_mscoco.zip"]


def test_too_little_space_is_refused_before_any_download(cli, site, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    status, _, error = cli("download", "--out", tmp_path, "--mirror", site.url)
    assert status == 1 and "GB free" in error and site.sent == 0


@pytest.mark.parametrize("name", ["../out.txt", "a\\..\\..\\out.txt", "{}/out.txt"])
def test_unpacking_stays_inside_the_folder(cli, site, tmp_path, name):
    site.files["test2015.zip"] = zipped({name.format(tmp_path): b"x"})
    flags = ["--mirror", site.url, "--splits", "test", "--unpack"]
    status, _, error = cli("download", "--out", tmp_path / "raw", *flags)
    assert status == 1 and "unsafe member" in error and not list(tmp_path.rglob("*out.txt"))
