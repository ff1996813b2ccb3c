import pytest
import trio
from harness import idle

import meshfleet
from meshfleet.model.errors import InvalidRequest, NotFound
from meshfleet.tools.registry import operations


def test_every_operation_is_a_method():
    assert set(operations()) <= set(vars(meshfleet.Client))


async def test_replies_are_typed_and_errors_are_raised(mesh):
    async with meshfleet.connect(env=mesh.env, cwd=mesh.project) as client:
        fleet = await client.spawn_fleet(agents=[meshfleet.AgentSpec(role="r", prompt="hi", command=["cat"])])
        waited = await client.wait_fleet(fleet_id=fleet.fleet_id)
        assert (waited.done, waited.results[0].output, waited.results[0].usage.cost_usd) == (True, "hi", None)
        assert (await client.call("list_fleets"))["fleets"][0]["id"] == fleet.fleet_id
        with pytest.raises(NotFound):
            await client.fleet_status(fleet_id="nope")
        with pytest.raises(InvalidRequest, match="fleet"):
            await client.wait_fleet(fleet="misspelt")


async def test_an_inbox_is_iterated_beside_other_calls_through_cancellation_and_a_crash(mesh):
    fleet, (agent,) = mesh.spawn(*idle("a"))
    async with meshfleet.connect(env=mesh.env) as client:
        with trio.move_on_after(0.05):
            await client.wait_fleet(fleet_id=fleet)

        async def write():
            for number in range(4):
                await client.send_message(to_agent_id=agent, type="alert", payload=str(number))
                if number == 1:
                    await trio.to_thread.run_sync(mesh.kill_daemon)

        heard = []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(write)
            inbox = client.inbox(agent)
            while len(heard) < 4:
                heard.append((await anext(inbox)).payload)
            await inbox.aclose()
        assert heard == ["0", "1", "2", "3"]
