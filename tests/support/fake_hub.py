"""A mock Hub on the loopback interface, with enough of the HTTP API to push a model and load it."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

OWNER_TOKEN = "hf_owner"  # reads private repositories; it is not the token in the client's environment
CONTRIBUTOR_TOKEN = "hf_contributor"  # may only open pull requests
_URL_PATTERN = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)(?:/([^/]+)/?(.*))?)?")
_CLIENT_SCRIPT = """
import json, os, sys, traceback
responses = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
namespace = {}
for line in sys.stdin:
    code, variables = json.loads(line)
    namespace.update(variables)
    try:
        exec(code, namespace)
        error = ""
    except BaseException:
        error = traceback.format_exc()
    print(json.dumps(error), file=responses, flush=True)
"""


def compute_sha1(content):
    return hashlib.sha1(content).hexdigest()


def read_files(directory, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in directory.iterdir()}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # repo_id: the files after each commit on main
        self.branches = {}  # (repo_id, branch): the same for another branch or a pull request
        self.private = {}
        self.owner_only = set()  # repositories that require OWNER_TOKEN
        self.commit_headers = {}  # repo_id: the last commit's summary and description
        self.create_requests = {}
        self.requested_paths = []

    def environment(self, home):
        """Return a subprocess environment with no other endpoint, and none of the user's tokens or downloads."""
        variables = {name: value for name, value in os.environ.items() if not re.match("HF_(?!LOWBIT)|HUGGING", name)}
        variables |= {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_TOKEN": "hf_mock", "no_proxy": "127.0.0.1"}
        return variables | {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def find_history(self, repo_id, revision):
        """Return the commits of a branch, or of the branch whose head is the commit `revision`."""
        histories = {name: history for (owner, name), history in self.branches.items() if owner == repo_id}
        histories["main"] = self.commits[repo_id]
        return (histories | {_hash_head(history): history for history in histories.values()}).get(revision)


def _hash_head(history):
    return compute_sha1(repr((len(history), history[-1])).encode())


@contextmanager
def serving_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


@contextmanager
def start_client(hub, home):
    """Yield a function that executes code in one subprocess, since huggingface_hub fixes its endpoint on import."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _CLIENT_SCRIPT], env=hub.environment(home), **pipes) as process:

        def execute(code, **variables):
            print(json.dumps([code, variables], default=os.fspath), file=process.stdin, flush=True)
            if error := json.loads(process.stdout.readline()):
                raise RuntimeError(error)

        try:
            yield execute
        finally:
            process.kill()


class _Handler(BaseHTTPRequestHandler):
    def has_token(self, token):
        return self.headers.get("Authorization") == f"Bearer {token}"

    def parse_url(self):
        """Return `(repo_id, action, revision, filename)`, or send an error and return None."""
        hub = self.server
        hub.requested_paths.append(self.path)
        match = _URL_PATTERN.fullmatch(urlsplit(self.path).path)
        if not match or match[1] not in hub.commits or (match[1] in hub.owner_only and not self.has_token(OWNER_TOKEN)):
            return self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        repo_id, action, revision, filename = (unquote(group or "") for group in match.groups())
        if action != "branch" and hub.find_history(repo_id, revision or "main") is None:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        return repo_id, action, revision or "main", filename

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.path == "/api/repos/create":
            return self.create_repository(json.loads(body))
        if not (route := self.parse_url()):
            return None
        repo_id, action, revision, _ = route
        is_pull_request = "create_pr" in parse_qs(urlsplit(self.path).query)
        if self.has_token(CONTRIBUTOR_TOKEN) and not is_pull_request:
            return self.reply({}, 403)
        if action == "branch":
            if hub.find_history(repo_id, revision) is not None:
                return self.reply({}, 409)
            hub.branches[repo_id, revision] = hub.commits[repo_id][-1:]
            return self.reply({})
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            return self.reply(
                {"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]}
            )
        return self.create_commit(repo_id, revision, body, is_pull_request)

    def create_repository(self, request):
        hub = self.server
        repo_id = f"{request.get('organization') or 'me'}/{request['name']}"
        hub.create_requests[repo_id] = request
        hub.commits.setdefault(repo_id, [{}])
        hub.private.setdefault(repo_id, bool(request.get("private")) or request.get("visibility") == "private")
        self.reply({"url": f"{hub.url}/{repo_id}"})

    def create_commit(self, repo_id, revision, body, is_pull_request):
        hub = self.server
        history = hub.find_history(repo_id, revision)
        if is_pull_request:
            history = history[-1:]
            hub.branches[repo_id, "refs/pr/1"] = history
        files = dict(history[-1])
        for change in map(json.loads, body.splitlines()):
            if change["key"] == "header":
                hub.commit_headers[repo_id] = change["value"]
            elif change["key"] == "file":
                files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif change["key"] == "deletedFile":
                del files[change["value"]["path"]]
        history.append(files)
        commit = _hash_head(history)
        url = f"{hub.url}/{repo_id}"
        pull_request_url = f"{url}/discussions/1" if is_pull_request else None
        self.reply({"commitUrl": f"{url}/commit/{commit}", "commitOid": commit, "pullRequestUrl": pull_request_url})

    def do_GET(self):
        if self.path == "/api/whoami-v2":
            return self.reply({"name": "me"})
        if not (route := self.parse_url()):
            return None
        repo_id, action, revision, filename = route
        history = self.server.find_history(repo_id, revision)
        files = history[-1]
        commit = _hash_head(history)
        if action == "resolve" and filename in files:
            content = files[filename]
            headers = {"X-Repo-Commit": commit, "ETag": f'"{compute_sha1(content)}"'}
            if byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.reply(content[int(byte_range[1]) : int(byte_range[2]) + 1], 206, headers)
            return self.reply(content, headers=headers)
        if action == "tree" and not filename:
            entries = files.items()
            return self.reply(
                [{"type": "file", "path": path, "size": len(data), "oid": compute_sha1(data)} for path, data in entries]
            )
        if action in ("", "revision"):
            return self.reply({"id": repo_id, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        return self.reply({}, 404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
