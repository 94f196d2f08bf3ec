"""Jailed code calls the operator's helpers, the operator's model, and its caller's functions."""

import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.agents import LOCAL, MODES, MOST_CALLS, Host, refused, value_of
from support.jails import MIB, in_modes, running, unique_sleep, wait_until_gone
from support.services import WARMGRAPH, clean_environment, in_background, timed_out, wait_for
from warmgraph.kg import shipped_text
from websockets.exceptions import ConnectionClosed

everywhere = in_modes([*MODES, LOCAL])

CAUGHT = """
def caught(call, *args):
    try:
        call(*args)
    except Exception as error:
        return type(error).__name__, str(error)
"""
# The descriptors of a run with callbacks: 63 to its warden, and the next one that is open.
RAW = """
import os, socket, struct
def frame(text, blob=b""):
    return struct.pack("!II", len(text), len(blob)) + text + blob
fd = next(n for n in range(64, 99) if os.path.exists(f"/proc/self/fd/{n}"))
"""


def key():
    return os.urandom(8).hex()


@everywhere
def test_sync_and_async_helpers_answer(host):
    code = "add(1, b=2), await echo_later({'é': [None, 1.5]})"
    assert host.value(code, callbacks=["add", "echo_later"]) == (3, {"é": [None, 1.5]})


def test_an_async_helper_behind_a_plain_decorator_is_awaitable(host):
    assert host.value("await decorated(7)", callbacks=["decorated"]) == 7


@everywhere
def test_gathered_calls_overlap(host):
    code = f"import asyncio; sorted(await asyncio.gather(*(meet('{key()}', 50) for _ in [0] * 50)))"
    assert host.value(code, callbacks=["meet"]) == list(range(50))


@everywhere
def test_calls_from_threads_overlap_and_each_gets_its_own_answer(host):
    code = f"""
from concurrent.futures import ThreadPoolExecutor
def work(n):
    meet_in_threads('{key()}', 8)
    return [echo(n) for _ in range(20)]
list(ThreadPoolExecutor(8).map(work, range(8)))"""
    assert host.value(code, callbacks=["meet_in_threads", "echo"]) == [[n] * 20 for n in range(8)]


def test_top_level_await_without_callbacks_is_pythons_error(host):
    error = host.run("import asyncio\nawait asyncio.sleep(0)")["error"]
    assert (error["type"], "'await' outside function" in error["message"]) == ("SyntaxError", True)


@everywhere
def test_final_var_does_not_stop_the_code_and_outlasts_its_failure(host):
    reply = host.run("FINAL_VAR('a', 1); FINAL_VAR('a', [2]); FINAL_VAR('b', None); 1 / 0")
    assert (reply["vars"], reply["error"]["type"]) == ({"a": [2], "b": None}, "ZeroDivisionError")


def test_a_var_that_is_set_again_and_again_gives_its_last_value(host):
    reply = host.run("for n in range(100): FINAL_VAR('best', [n, 'x' * 100_000])")
    assert (reply["vars"]["best"][0], reply["truncated"]) == (99, False)


def test_vars_beyond_the_limit_are_left_out_and_the_reply_says_so(host):
    reply = host.run(f"FINAL_VAR('b', 'old')\nfor name in 'ab': FINAL_VAR(name, 'x' * {3 * MIB})")
    assert (list(reply["vars"]), reply["truncated"]) == (["a"], True)


@pytest.mark.parametrize("call", ["fail(kind)", "await fail_later(kind)"])
@pytest.mark.parametrize(
    ("kind", "seen"),
    [
        ("ValueError", "ValueError('why')"),
        ("KeyError", "KeyError('why')"),
        ("Odd", "CallbackError('Odd: why')"),
        ("Mute", "CallbackError('Mute: "),
        ("SystemExit", "CallbackError('SystemExit: why')"),
        ("KeyboardInterrupt", "CallbackError('KeyboardInterrupt: why')"),
        ("GeneratorExit", "CallbackError('GeneratorExit: why')"),
        ("asyncio.CancelledError", "CallbackError('CancelledError: why')"),
    ],
)
def test_a_helpers_exception_is_caught_in_the_guest(host, call, kind, seen):
    code = f"try: {call}\nexcept Exception as error: seen = repr(error)\nseen"
    fields = {"inputs": {"kind": kind}, "callbacks": ["fail", "fail_later"], "timeout_s": 5}
    assert host.value(code, **fields).startswith(seen)


def test_an_uncaught_exception_shows_only_the_snippets_frames(host):
    stderr = host.run("fail('ValueError')", callbacks=["fail"])["stderr"]
    assert (stderr.count('File "'), stderr.splitlines()[-1]) == (1, "ValueError: why")


def test_a_helper_that_was_not_named_is_undefined_and_the_error_says_what_to_add(host):
    error = host.run("add(1)", callbacks=["echo"])["error"]
    assert (error["type"], 'add "add" to `callbacks`' in error["message"]) == ("NameError", True)


def test_a_helper_that_was_not_named_is_not_run_for_a_handmade_frame(host):
    code = f"""{RAW}
os.write(fd, frame(b'{{"op":"call","id":1,"name":"note"}}', b'[["{(mark := key())}"],{{}}]'))
os.read(fd, 999)[8:].decode()"""
    assert "does not name note" in host.value(code, callbacks=["echo"])
    assert host.helper("notes", mark) == []


@pytest.mark.parametrize("name", ["missing", "_private", "getcwd", "Odd", "rlm_query"])
def test_a_callback_that_no_one_serves_is_refused(host, name):
    assert name in refused(host.post("", callbacks=[name]), 422, "unknown_callback")["detail"]


@pytest.mark.parametrize("text", ["{1}", "b''", "float('nan')", "{(1, 2): 3}", "'x' * (5 << 20)"])
def test_a_value_that_is_not_json_or_is_too_large_is_an_error_both_ways(host, text):
    code = f"""{CAUGHT}
errors = caught(echo, {text}), caught(FINAL_VAR, 'v', {text}), caught(evaluate, {text!r})
errors, echo(1)"""
    errors, after = host.value(code, callbacks=["echo", "evaluate"])
    for name, (kind, message) in zip(("echo", "FINAL_VAR", "evaluate"), errors, strict=True):
        assert kind in ("TypeError", "ValueError")
        assert name in message
    assert after == 1


@everywhere
def test_a_large_value_crosses_both_ways(host):
    assert host.value(f"len(echo(text_of({3 * MIB})))", callbacks=["echo", "text_of"]) == 3 * MIB


def test_calls_past_the_count_are_refused(host):
    code = f"{CAUGHT}\n[echo(n) for n in range({MOST_CALLS})][-1], caught(echo, 0)"
    last, (kind, message) = host.value(code, callbacks=["echo"])
    assert (last, kind, f"at most {MOST_CALLS} calls" in message) == (999, "CallbackError", True)


@pytest.mark.slow
def test_calls_past_the_bytes_in_all_are_refused(host):
    code = f"for _ in range(99): text_of({3 * MIB})"
    error = host.run(code, callbacks=["text_of"], timeout_s=100)["error"]
    assert "bytes in all" in error["message"]


@everywhere
def test_a_helper_that_hangs_is_cancelled_at_the_runs_timeout(host):
    def hang(timeout_s):
        mark = key()
        reply = host.run(f"await hang('{mark}')", callbacks=["hang"], timeout_s=timeout_s)
        assert reply["status"] == "timeout"
        return mark

    mark = timed_out(hang, lambda mark: host.helper("notes", mark))
    wait_for(lambda: host.helper("notes", mark) == ["began", "ended"], "its cancellation")


@pytest.mark.slow
def test_sync_helpers_that_hang_hold_up_neither_other_runs_nor_shutdown(new_service, hosts):
    host = Host(new_service("--helpers", hosts.helpers))
    code = """import threading
for _ in range(100): threading.Thread(target=wait_at_gate, args=['shut']).start()"""
    with host.stream(code, callbacks=["wait_at_gate"]):
        count = {"code": "len(notes('shut'))", "callbacks": ["notes"], "timeout_s": 5}
        wait_for(lambda: host.value(**count) == 100, "every call")
    assert host.helper("add", 1, 2) == 3
    host.service.process.terminate()
    assert host.service.process.wait(30) == 0


@everywhere
@pytest.mark.parametrize(
    "junk",
    ["b'\\xff' * 8", "frame(b'{')", "frame(b'[]')", """frame(b'{"op":"call","id":"x"}')"""],
    ids=["too large", "not JSON", "not an object", "no id"],
)
def test_junk_from_a_guest_closes_only_its_own_way_to_the_host(host, junk):
    bystander = in_background(host.helper, "wait_at_gate", gate := key())
    wait_for(lambda: host.helper("notes", gate), "the other run")
    code = f"{CAUGHT}{RAW}\nos.write(fd, {junk})\ncaught(echo, 1)"
    kind, message = host.value(code, callbacks=["echo"])
    assert (kind, "frame" in message) == ("CallbackError", True)
    host.helper("open_gate", gate)
    assert bystander.result(60) is None


def test_a_forked_copy_is_told_that_it_cannot_call(host):
    code = f"{CAUGHT}import os\nif not os.fork(): print(caught(echo, 1)); os._exit(0)\nos.wait()"
    assert "forked process" in host.run(code, callbacks=["echo"])["stdout"]


@everywhere
def test_the_callers_own_functions_are_served_over_the_socket(host):
    code = f"""{CAUGHT}import asyncio
await asyncio.gather(far(1), far(2)), caught(near), add(1, 2)"""
    serves = {"far": "async", "near": "sync"}
    with host.stream(code, callbacks=["far", "near", "add"], serves=serves) as stream:
        for call in reversed([stream.until("call"), stream.until("call")]):
            stream.send(type="return", id=call["id"], value=call["args"][0] * 10)
        error = {"type": "LookupError", "message": "why"}
        stream.send(type="return", id=stream.until("call")["id"], error=error)
        assert value_of(stream.until("result")) == ([10, 20], ("LookupError", "why"), 3)


@pytest.mark.parametrize(
    "junk",
    [
        *("{", "[]", b"\xff", '{"type": "return"}', '{"type": "return", "id": 1, "value": NaN}'),
        *('{"type": "return", "id": 9}', '{"type": "return", "id": 1, "result": 5}'),
    ],
)
def test_junk_from_a_caller_ends_its_run_with_the_reason(host, junk):
    with host.stream("print('so far'); mine()", callbacks=["mine"]) as stream:
        stream.until("call")
        stream.socket.send(junk)
        reply = stream.until("result")
    assert (reply["status"], reply["error"]["type"]) == ("killed", "BadFrame")
    assert reply["stdout"] == "so far\n"


def test_an_answer_that_is_too_large_is_an_error_in_the_guest(host):
    with host.stream("mine()", callbacks=["mine"]) as stream:
        stream.send(type="return", id=stream.until("call")["id"], value="x" * 5 * MIB)
        assert "the limit is" in stream.until("result")["error"]["message"]


@everywhere
@pytest.mark.parametrize("how", ["vanishes", "sends too much"])
def test_a_caller_that_is_lost_mid_call_takes_its_run_with_it(host, how):
    command = unique_sleep()
    code = f"import subprocess; subprocess.Popen({command}); mine()"
    with host.stream(code, callbacks=["mine"]) as stream:
        stream.until("call")
        wait_for(lambda: running(command), "its subprocess")
        if how == "vanishes":
            stream.socket.socket.shutdown(2)
        else:
            with pytest.raises(ConnectionClosed):
                stream.socket.send("x" * 9 * MIB)
                stream.until("result")
        wait_until_gone(command)
    assert host.helper("add", 1, 2) == 3


def test_callbacks_need_a_rung_with_host_callbacks(host):
    edited = shipped_text().replace(":NativeRuntime, :HostCallbacks,", ":NativeRuntime,", 1)
    space = host.open()
    host.service.client.apply_ontology(edited)
    try:
        assert host.value("1") == space.value("1") == 1
        for each in (host, space):
            problem = refused(each.post("add(1)", callbacks=["add"]), 422, "no_rung")
            assert "HostCallbacks" in problem["detail"]
        assert host.run("add(1)", callbacks=["add"], policy="trusted")["rung"] == "local"
    finally:
        host.service.client.apply_ontology(shipped_text())


@pytest.mark.parametrize(
    ("helpers", "settings", "said"),
    [
        ("absent", {}, "No module named 'absent'"),
        ("broken.py", {}, "SyntaxError"),
        ("empty", {}, "offers no helper"),
        ("", {"WARMGRAPH_LLM_URL": "http://[::1"}, "WARMGRAPH_LLM_URL"),
        ("", {"WARMGRAPH_LLM_URL": "http://127.0.0.1", "WARMGRAPH_LLM_API_KEY": "é"}, "API_KEY"),
    ],
)
@pytest.mark.slow
def test_bad_helpers_stop_the_service_with_the_reason(tmp_path, helpers, settings, said):
    (tmp_path / "broken.py").write_text("def (")
    (tmp_path / "empty.py").write_text("from os import getcwd")
    command = [WARMGRAPH, "serve", "--port", "0", "--state-dir", "state", "--helpers", helpers]
    env = clean_environment(**settings)
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, timeout=60)
    assert done.returncode
    assert said in " ".join(done.stderr.decode().split())
    assert b"Traceback" not in done.stderr


class Model(BaseHTTPRequestHandler):
    """Answers with the request, or with the key in the ways that endpoints fail."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"]))
        prompt = body["messages"][-1]["content"]
        answer = {"choices": [{"message": {"content": json.dumps(body)}}]}
        if prompt != "hang up":
            self.send_response(401 if prompt == "refuse" else 200)
            self.end_headers()
            wrong = {"error": self.headers["Authorization"]}
            self.wfile.write(json.dumps(wrong if prompt in ("refuse", "junk") else answer).encode())

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_rlm_query_asks_the_operators_model_and_the_key_stays_outside(new_service):
    secret = f"sk-{key()}"
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        settings = {"llm_url": url, "llm_model": "small", "llm_api_key": secret}
        host = Host(new_service(env={"no_proxy": "*"}, **settings))
        code = """import asyncio, os
asked = await rlm_query("why?", "because", system="be brief", max_tokens=5)
wrong = [rlm_query(text) for text in ("refuse", "junk", "hang up")] + [rlm_query("", model="big")]
errors = await asyncio.gather(*wrong, return_exceptions=True)
asked, [repr(each) for each in errors], open("/proc/self/environ").read(), dict(os.environ)"""
        seen = host.value(code, callbacks=["rlm_query"])
        server.shutdown()
    assert json.loads(seen[0]) == {
        "model": "small",
        "max_tokens": 5,
        "messages": [
            {"role": "system", "content": "be brief"},
            {"role": "user", "content": "why?\n\nbecause"},
        ],
    }
    words = ("HTTP 401", "not send a chat completion", "ConnectionError", "no option model")
    assert [word for word, error in zip(words, seen[1], strict=True) if word not in error] == []
    assert server.seen == [("/v1/chat/completions", f"Bearer {secret}")] * 4
    assert secret not in repr(seen) + host.service.log()
