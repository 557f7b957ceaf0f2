import hashlib
import io
import random
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import TOY_PANEL, edit, read, toy_study

BOOK = random.Random(0).randbytes(600_000)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Files(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.asked.append((self.path, start))
        data = self.server.files.get(self.path, b"")[start:]
        self.send_response(404 if self.path not in self.server.files else 206 if start else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[: self.server.cut_after])


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.files, server.asked, server.cut_after = {"/book.bin": BOOK}, [], None
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def fetch_book(ec, table, **options):
    if not (ec.folder / "study").exists():
        toy_study(ec, TOY_PANEL, f"[sources.book]\n{table}\n")
    return ec("fetch", "--protocol", "study", "--only", "book", **options)


def url_table(web, pinned=None):
    return f'kind = "url"\nurl = "{web.url}/{{file}}"\nsha256 = {{ "book.bin" = "{pinned or sha256(BOOK)}" }}'


def test_a_broken_download_resumes_and_then_needs_no_network(ec, web):
    web.cut_after = 300_000
    assert "goes on from where" in fetch_book(ec, url_table(web), status=3).err
    web.cut_after = None
    fetch_book(ec, "")
    assert [start > 0 for _, start in web.asked] == [False, True]
    assert read(ec.run / "sources/book.json")["files"] == {"book.bin": {"sha256": sha256(BOOK), "bytes": len(BOOK)}}
    fetch_book(ec, "")
    assert len(web.asked) == 2


def test_a_damaged_cache_is_fetched_again(ec, web):
    fetch_book(ec, url_table(web))
    [cached] = (ec.folder / "cache").rglob("book.bin")
    cached.write_bytes(b"rot")
    fetch_book(ec, "")
    assert cached.read_bytes() == BOOK


def test_a_download_with_another_hash_is_refused_and_not_kept(ec, web):
    assert f"has sha256 {sha256(BOOK)}, not the pinned" in fetch_book(ec, url_table(web, "0" * 64), status=2).err
    assert not [path for path in (ec.folder / "cache/url").rglob("*") if path.is_file()]


@pytest.mark.parametrize(("member", "status"), [("docs/a.txt", 0), ("docs/../../a.txt", 2)])
def test_a_package_is_found_by_name_and_unpacked_inside_the_cache(ec, web, member, status):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name in (member, "setup.py"):
            entry = tarfile.TarInfo(f"book-1/{name}")
            entry.size = 4
            tar.addfile(entry, io.BytesIO(b"text"))
    web.files = {
        "/simple/my-book/": b'<a href="../../f/book-1.tar.gz#sha256=x">',
        "/f/book-1.tar.gz": archive.getvalue(),
    }
    table = (
        'kind = "pypi"\npackage = "My_Book"\narchive = "book-1.tar.gz"\narchive_sha256 ='
        f' "{sha256(archive.getvalue())}"'
    )
    fetch_book(ec, f'{table}\ninclude = ["docs/**"]', env={"PIP_INDEX_URL": f"{web.url}/simple"}, status=status)
    assert [path.name for path in (ec.folder / "cache").rglob("*.[tp][xy]*")] == ["a.txt"] * (status == 0)


def test_a_checkout_must_be_at_the_pinned_commit(ec):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, "-C", ec.folder / "upstream", *arguments], text=True).strip()

    (ec.folder / "upstream").mkdir()
    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "-m", "start")
    git("tag", "v1")
    commit = git("rev-parse", "HEAD")
    table = f'kind = "git"\nurl = "file://{ec.folder}/upstream"\ntag = "v1"\ncommit = "00000000"'
    assert f"is at commit {commit[:12]}" in fetch_book(ec, table, status=2).err
    edit(ec.folder / "study/protocol.toml", "00000000", commit[:8])
    ec("freeze", "study", "--amend", "the right commit")
    fetch_book(ec, "")
    assert read(ec.run / "sources/book.json")["facts"] == {"commit": commit}


def test_a_source_that_changed_since_it_was_fetched_is_not_used(ec):
    protocol = toy_study(ec, TOY_PANEL)
    ec("fetch", "--protocol", protocol)
    (protocol.parent / "texts/doc0.txt").write_text("other")
    assert "doc0.txt has changed since it was fetched" in ec("build-prompts", status=2).err


def test_a_download_that_cannot_fit_is_refused_before_it_starts(ec, web):
    assert "is needed in" in fetch_book(ec, url_table(web) + f"\nsize_bytes = {10**17}", status=3).err
    assert web.asked == []


@pytest.mark.parametrize(
    ("said", "expected"),
    [({"X-Error-Message": "this mirror lacks it"}, "'this mirror lacks it'"), ({}, "ask for access on its page")],
)
@pytest.mark.thorough
def test_a_refusal_by_the_hub_is_given_in_its_own_words_if_it_has_any(ec, web, said, expected):
    class Refusing(Files):
        def do_GET(self):
            self.send_response(403)
            for name, value in (said | {"Content-Length": "0"}).items():
                self.send_header(name, value)
            self.end_headers()

        do_HEAD = do_GET

    web.RequestHandlerClass, ec.starts_afresh = Refusing, True
    table = f'kind = "hf-model"\nrepo = "some/model"\nrevision = "{"a" * 40}"'
    err = fetch_book(ec, table, status=3, env={"HF_ENDPOINT": web.url, "HF_HUB_OFFLINE": "0"}).err
    assert "status 403" in err and expected in err and ("HF_TOKEN" in err) == (not said)
