"""`rlm_query` against the ways in which a chat endpoint on loopback answers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from warmgraph.sandboxes.protocol import HostError
from warmgraph.service.callbacks.llm import LanguageModel
from warmgraph.service.settings import Settings


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, body))
        status, answer, *retry_after = self.server.answers.pop(0)
        self.send_response(status)
        self.send_header("Retry-After", retry_after[0] if retry_after else "0")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def completion(content, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}


@pytest.fixture
async def endpoint(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        model = LanguageModel(Settings(llm_url=f"http://127.0.0.1:{server.server_port}/v1/?v=2"))
        server.ask = model.rlm_query
        yield server
        await model.close()
        server.shutdown()


async def test_a_busy_endpoint_is_asked_again_at_an_address_with_its_query(endpoint):
    endpoint.answers = [(429, {}), (503, {}), completion("cut sho", "length")]
    assert await endpoint.ask("why?", max_completion_tokens=2) == "cut sho"
    body = {"messages": [{"role": "user", "content": "why?"}], "max_completion_tokens": 2}
    assert endpoint.seen == [("/v1/chat/completions?v=2", body)] * 3


@pytest.mark.parametrize(
    ("answers", "said"),
    [
        ([completion(None, "length")], "limit on tokens"),
        ([completion("part", "content_filter")], "content filter"),
        ([(400, {"error": {"code": 400, "type": "BadRequestError"}})], "400 .type BadRequestError"),
        ([(500, {})] * 3, "HTTP 500"),
        ([(429, {}, "3600")], "HTTP 429"),
    ],
)
async def test_no_answer_is_an_error_that_says_why(endpoint, answers, said):
    endpoint.answers = list(answers)
    with pytest.raises(HostError, match=said):
        await endpoint.ask("why?")
    assert len(endpoint.seen) == len(answers)
