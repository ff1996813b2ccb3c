"""Large prompts, outputs and fleets."""

import hashlib
import json
import sys
from pathlib import Path

import pytest
from harness import py, sh

LINE = "日本語のテキスト 😀 token=abc\tünï\n"


def wire_size(client, tool, **arguments):
    return len(
        json.dumps(client.request("tools/call", name=tool, arguments=arguments), ensure_ascii=False).encode()
    )


def test_a_prompt_of_several_megabytes_arrives_intact(mesh):
    prompt = "- --help $(touch pwned) " + LINE * 120_000
    digest = "import hashlib, sys; print(hashlib.sha256(sys.stdin.buffer.read()).hexdigest())"
    client = mesh.mcp()
    fleet = client.call("spawn_fleet", agents=[py(digest, prompt=prompt)])["fleet_id"]
    assert mesh.wait(fleet)["results"][0]["output"].strip() == hashlib.sha256(prompt.encode()).hexdigest()
    assert wire_size(client, "fleet_status", fleet_id=fleet) < 2000


@pytest.mark.skipif(sys.platform != "linux", reason="reads the daemon's peak memory from /proc")
@pytest.mark.parametrize("runtime", ["command", "opencode"])
def test_fifty_megabytes_page_back_exactly_from_a_small_daemon(mesh, runtime):
    block = LINE * 22_500
    client = mesh.mcp()
    if runtime == "command":
        spec, expected = (
            py(f"import sys; sys.stdout.buffer.write({LINE!r}.encode() * 22_500 * 50)"),
            block * 50,
        )
    else:
        mesh.fake_opencode(f"[emit('text', text={LINE!r} * 22_500 + '.') for _ in range(50)]; step()")
        spec, expected = {"role": "r", "prompt": "p"}, "\n\n".join([block + "."] * 50)
    fleet, (agent, _) = mesh.spawn(spec, sh("echo short"))
    huge, short = mesh.wait(fleet)["results"]
    assert short["output"] == "short\n"
    assert all(
        wire_size(client, tool, fleet_id=fleet) < 62_000 for tool in ("collect_results", "fleet_status")
    )

    pages, reply = [huge["output"]], {"next_offset": huge["next_offset"], "eof": False}
    while not reply["eof"]:
        reply = mesh.call("read_output", agent_id=agent, offset=reply["next_offset"])
        pages.append(reply["output"])
    assert reply["size"] > 50_000_000 and "".join(pages) == expected
    status = Path(f"/proc/{client.call('get_health')['pid']}/status").read_text()
    assert int(status.partition("VmHWM:")[2].split()[0]) < 150 * 1024


def test_output_past_the_cap_fails_at_once_and_keeps_its_start(mesh):
    mesh.reconnect(MESHFLEET_MAX_OUTPUT_BYTES="1000")
    endless, barely = mesh.run(sh("echo x >> starts; exec yes"), py("print('x' * 1000)"))
    assert (endless["reason"], endless["output"]) == ("output_limit", "y\n" * 500)
    assert barely["reason"] == "output_limit"
    assert mesh.lines("starts") == ["x"]


def test_a_large_fleet_is_paged_and_each_agent_appears_once(mesh):
    fleet, ids = mesh.spawn(*(sh("cat; head -c 300 /dev/zero", prompt=f"{n} " * 100) for n in range(200)))
    assert mesh.wait(fleet)["counts"] == {"complete": 200}
    for tool, items, key in (("fleet_status", "agents", "id"), ("collect_results", "results", "agent_id")):
        seen, reply = [], {"next_offset": 0}
        while "next_offset" in reply:
            reply = mesh.call(tool, fleet_id=fleet, offset=reply["next_offset"])
            assert len(json.dumps(reply, separators=",:")) < 55_000
            seen += [item[key] for item in reply[items]]
        assert seen == ids
    chosen = mesh.call("collect_results", fleet_id=fleet, agent_ids=[ids[7]])["results"]
    assert [result["output"] for result in chosen] == ["7 " * 100 + "\0" * 300]
