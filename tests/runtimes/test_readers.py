"""The readers, on trimmed output of the real CLIs."""

import json
import random
from pathlib import Path

import msgspec
import pytest

from meshfleet.model.outcome import Usage
from meshfleet.runtimes import RUNTIMES
from meshfleet.runtimes.base import Children

STREAMS = Path(__file__).parents[1] / "fixtures" / "streams"
CLIS = ["opencode", "claude", "codex", "gemini"]
NOTHING = Usage()


def events_of(stream):
    return [json.loads(line) for line in (STREAMS / f"{stream}.jsonl").read_text().splitlines()]


def follow(cli, events, earlier=NOTHING):
    reader = RUNTIMES[cli].reader(earlier)
    return reader, "".join(reader.feed(json.dumps(event).encode() + b"\n") for event in events)


def read(stream):
    return follow(stream.partition("-")[0], events_of(stream))


@pytest.mark.parametrize(("cli", "cost"), list(zip(CLIS, [0.0012, 0.0016, None, None], strict=True)))
def test_a_whole_run(cli, cost):
    reader, output = read(f"{cli}-tool")
    assert (output, reader.usage) == ("Tool done", Usage(200, 40, 0, cost))
    assert reader.session_id and reader.finished
    assert reader.verdict(0, "Error: expected 1 to equal 2 in src/fallback.ts") is None


@pytest.mark.parametrize(
    ("stream", "exit_code", "reason", "retry"),
    [
        *((f"{cli}-error-401", 1, "auth", False) for cli in CLIS),
        *((f"{cli}-error-429", 1, "provider_error", True) for cli in CLIS),
        *((f"{cli}-error-429", 0, "provider_error", False) for cli in CLIS),
        *((f"{cli}-tool", 3, "exit_code", True) for cli in CLIS),
        ("opencode-denied-exit0", 0, "permission_denied", False),
        ("claude-error-max-turns", 1, "cut_off", True),
        ("gemini-error-empty-exit0", 0, "no_answer", False),
    ],
)
def test_verdicts(stream, exit_code, reason, retry):
    reader, output = read(stream)
    fault = reader.verdict(exit_code, "")
    assert (fault.reason, fault.retry) == (reason, retry)
    assert "mock error" not in output


@pytest.mark.parametrize("cli", CLIS)
def test_an_error_is_no_final_result_because_a_stopped_cli_may_report_one(cli):
    assert not read(f"{cli}-error-429")[0].finished


@pytest.mark.parametrize(
    ("cli", "stderr", "reason", "retry"),
    [
        ("opencode", "\x1b[91mError: \x1b[0mSession not found", "session_lost", True),
        ("opencode", "Error: database is locked", "exit_code", True),
        ("opencode", "Config file is not valid JSON(C): \n--- JSONC Input ---\nsecret", "bad_config", False),
        ("claude", "No conversation found with session ID: 4e01", "session_lost", True),
        ("claude", "--agent 'nope' not found. Available agents: Plan", "wrong_persona", False),
        ("codex", "thread/resume failed: no rollout found for thread id 01a2", "session_lost", True),
        ("codex", "required MCP servers failed to initialize: meshfleet", "mesh_unavailable", True),
        ("gemini", 'Error resuming session: Invalid session identifier "943a"', "session_lost", True),
    ],
)
def test_failures_that_have_no_event(cli, stderr, reason, retry):
    fault = follow(cli, [])[0].verdict(1, stderr)
    assert (fault.reason, fault.retry) == (reason, retry)
    assert "\x1b" not in fault.error and "secret" not in fault.error


def test_stderr_names_no_cause_once_the_model_has_worked():
    assert read("opencode-tool")[0].verdict(1, "Session not found").reason == "exit_code"


def test_opencode_names_an_unknown_model_on_stderr_alone():
    reader, _ = read("opencode-error-unknown-model")
    fault = reader.verdict(1, 'error="ProviderModelNotFoundError: Model not found: a/b." cause="stack"')
    assert (fault.reason, fault.retry) == ("unknown_model", False)
    assert "a/b" in fault.error


def test_opencode_as_the_wrong_persona_fails_despite_its_answer():
    fault = read("opencode-tool")[0].verdict(0, '! agent "nope" not found. Falling back to default agent')
    assert (fault.reason, fault.retry) == ("wrong_persona", False)


@pytest.mark.parametrize(
    ("cli", "refused"),
    [
        ("claude", ["Write", "Bash", "mcp__fleet__echo"]),
        ("codex", ["echo"]),
        ("gemini", ["write_file", "run_shell_command"]),
    ],
)
def test_a_refusal_fails_the_run_only_if_no_answer_follows(cli, refused):
    reader, output = read(f"{cli}-denied-exit0")
    assert (output, reader.refused, reader.verdict(0, "")) == ("done", refused, None)
    silent = json.loads(json.dumps(events_of(f"{cli}-denied-exit0")).replace('"done"', '""'))
    assert follow(cli, silent)[0].verdict(0, "").reason == "permission_denied"


@pytest.mark.parametrize("cli", CLIS)
def test_an_empty_reply_after_work_is_no_failure(cli):
    reader, output = follow(cli, json.loads(json.dumps(events_of(f"{cli}-tool")).replace("Tool done", "")))
    assert (output, reader.verdict(0, "")) == ("", None)


@pytest.mark.parametrize("cli", CLIS)
def test_a_stream_that_stops_early_is_cut_off(cli):
    events = events_of(f"{cli}-tool")
    for length in range(len(events)):
        fault = follow(cli, events[:length])[0].verdict(0, "")
        assert (fault.reason, fault.retry) == ("cut_off", False)


def test_opencode_may_recover_from_a_broken_stream_but_not_loop():
    reader, output = read("opencode-stream-cut")
    assert (output, reader.verdict(0, "")) == ("partial\n\nsecond", None)
    looping, _ = follow("opencode", events_of("opencode-stream-cut")[:3] * 5)
    assert looping.hopeless.reason == "provider_error"
    assert looping.verdict(-15, "") == looping.hopeless


def test_claude_gets_one_retry_to_renew_its_login():
    retry = {"type": "system", "subtype": "api_retry", "error_status": 401}
    assert follow("claude", [retry])[0].hopeless is None
    assert follow("claude", [retry, retry])[0].hopeless.reason == "auth"
    assert read("claude-error-429")[0].hopeless is None


def test_claude_counts_each_message_once_before_its_result():
    start, first, *_ = events_of("claude-tool")
    assert follow("claude", [start, first, first])[0].usage == Usage(100, 1)


def test_a_subagents_text_is_not_claudes_output():
    events = [event | {"parent_tool_use_id": "toolu_1"} for event in events_of("claude-tool")]
    assert follow("claude", events)[1] == ""


def test_totals_of_a_conversation_become_usage_of_the_run():
    assert follow("codex", events_of("codex-tool"), Usage(150, 10))[0].usage == Usage(50, 30)
    assert follow("codex", events_of("codex-tool"), Usage(900, 10))[0].usage == Usage(200, 40)
    events = events_of("claude-tool")
    del events[-1]["model_usage_since_last_result"]
    assert follow("claude", events, Usage(150, 10, 0, 0.001))[0].usage == Usage(50, 30, 0, 0.0006)


def test_opencodes_zero_is_an_unknown_cost():
    events = json.loads(json.dumps(events_of("opencode-tool")).replace("0.0006", "0"))
    assert follow("opencode", events)[0].usage == Usage(200, 40)


@pytest.mark.parametrize(("cli", "until_tool"), list(zip(CLIS, [1, 2, 4, 3], strict=True)))
def test_only_a_running_tool_excuses_silence(cli, until_tool):
    events, busy = events_of(f"{cli}-tool"), Children(count=2, in_other_groups=1, computing=False)
    assert follow(cli, events[:until_tool])[0].is_working(busy)
    assert not follow(cli, events[: until_tool - 1])[0].is_working(busy)
    assert not follow(cli, events)[0].is_working(busy)


def damaged(value, chance):
    if chance.random() < 0.06:
        return chance.choice([None, [], {}, "x", "\ud83d", 1.5, -1, True, [1], {"type": 1}])
    if isinstance(value, dict):
        return {key: damaged(item, chance) for key, item in value.items() if chance.random() > 0.02}
    return [damaged(item, chance) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("cli", CLIS)
def test_garbled_lines_and_unknown_events_change_nothing(cli):
    reader, output = RUNTIMES[cli].reader(NOTHING), ""
    for event in events_of(f"{cli}-tool"):
        for noise in (b"", b"\xff\xfe", b'{"type":', b"[]", b"null", b'{"type":"new"}', b"[" * 100_000):
            output += reader.feed(noise)
        output += reader.feed(json.dumps(event).encode() + b"\r\n")
    assert (output, reader.verdict(0, "")) == ("Tool done", None)


@pytest.mark.parametrize("stream", sorted(path.stem for path in STREAMS.iterdir()))
def test_events_of_any_shape_leave_a_result_that_can_be_stored(stream):
    chance, events = random.Random(stream), events_of(stream)
    for _ in range(40):
        reader, output = follow(stream.partition("-")[0], [damaged(event, chance) for event in events])
        result = (output, reader.session_id, reader.model, reader.refused, reader.usage)
        shape = tuple[str, str | None, str | None, list[str], Usage]
        assert msgspec.json.decode(msgspec.json.encode(result), type=shape) == result
        assert msgspec.json.encode(reader.verdict(1, ""))
