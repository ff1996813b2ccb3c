import os
import sys
from dataclasses import replace

import pytest
import trio
from repositories import LINES, Repository, contents, edited, write

from meshfleet.fleets.git import GitError
from meshfleet.fleets.merging import diff, merge, remove
from meshfleet.fleets.worktrees import snapshot


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path)


async def merged(*agents, **options):
    return await merge(
        agents[0].git, {agent.base for agent in agents}, [agent.branch for agent in agents], **options
    )


async def removed(agent, **options):
    return await remove(agent.git, str(agent.path), agent.branch, **options)


async def test_work_lands_on_top_of_whatever_the_user_has_done_since(repo):
    write(repo.root, {"a.txt": edited(0), "untracked": "u\n"})
    one = await repo.worked("one", {"a.txt": edited(0, 20), "untracked": "u\nmore\n"})
    two = await repo.worked("two", {"a.txt": edited(0, 40)}, one.base)
    repo.commit({"a.txt": edited(60)})
    write(repo.root, {"a.txt": edited(60, 80)})
    before = repo.state()
    preview = await merged(one, two, dry_run=True)
    assert repo.state() == before
    result = await merged(one, two)
    assert result == replace(preview, applied=True)
    assert result.files == ["a.txt", "untracked"]
    assert (repo.root / "a.txt").read_text() == edited(20, 40, 60, 80)
    assert repo.state()[1:] == before[1:]


async def test_odd_names_binaries_renames_modes_and_links(repo):
    names = ["-rf", "a b", "new\nline", ":(glob)*", 'q"uote', "é评", "sub/b.txt/deeper"]
    if sys.platform == "linux":
        names.append(os.fsdecode(b"latin\xe9"))
    agent = await repo.agent("one")
    write(agent.path, {"a.txt": None, "sub/b.txt": None, "moved.txt": LINES, "blob": bytes(range(256))})
    write(agent.path, dict.fromkeys(names, "x\r\n"))
    (agent.path / "blob").chmod(0o777 & ~repo.git.umask)
    (agent.path / "link").symlink_to("nowhere")
    await agent.finish()
    write(repo.root, {"a.txt": edited(5)})
    result = await merged(agent)
    "".join(result.files).encode()
    write(agent.path, {"moved.txt": edited(5)})
    assert contents(repo.root) == contents(agent.path)


async def test_conflicts_are_named_and_change_nothing_unless_markers_are_asked_for(repo):
    one = await repo.worked("one", {"sub/b.txt": "one\n", "fine": "x"})
    two = await repo.worked("two", {"sub/b.txt": "two\n"})
    three = await repo.worked("three", {"a.txt": None})
    write(repo.root, {"a.txt": edited(1)})
    before = repo.state()
    result = await merged(one, two, three)
    assert result.conflicts == {two.branch: ["sub/b.txt"], three.branch: ["a.txt"]}
    assert not result.applied
    assert repo.state() == before
    assert not await removed(one)

    assert (await merged(one, two, markers=True)).applied
    assert "one\n=======\ntwo\n" in (repo.root / "sub/b.txt").read_text()
    write(repo.root, {"sub/b.txt": "resolved\n"})
    assert (await merged(one, two)).already_merged == [one.branch, two.branch]
    assert not await removed(two)


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [("x.log", "x.log"), ("x.log", "x.log/f"), ("x.log/f", "x.log"), ("x.log/f", "x.log/f")],
)
async def test_an_ignored_file_is_never_overwritten(repo, mine, theirs):
    agent = await repo.worked("one", {".gitignore": "", theirs: "theirs"})
    write(repo.root, {mine: "secret"})
    before = repo.state()
    assert (await merged(agent)).conflicts
    assert repo.state() == before


async def test_a_repository_in_the_way_is_never_written_to(repo):
    agent = await repo.worked("one", {"inner/f": "theirs"})
    write(repo.root, {"inner/f": "mine"})
    repo("init", "inner")
    with pytest.raises(GitError, match="inner is a repository of its own"):
        await merged(agent)
    assert (repo.root / "inner/f").read_text() == "mine"


async def test_a_second_merge_brings_only_what_is_new(repo):
    one = await repo.worked("one", {"sub/b.txt": "first\n", "scratch": "x"})
    two = await repo.worked("two", {"two": "2"}, parents=[one])
    await merged(two)
    write(repo.root, {"two": "reworded"})
    assert (await merged(one)).already_merged == [one.branch]
    await two.finish({"sub/b.txt": "second\n", "scratch": None})
    assert (await merged(one, two)).files == ["scratch", "sub/b.txt"]
    assert (repo.root / "two").read_text() == "reworded"

    repo("stash", "--include-untracked")
    assert (await merged(one, two)).files == []
    await merged(one, two, again=True)
    assert contents(repo.root) == contents(two.path)


async def test_submodules_are_left_alone(repo, tmp_path):
    library = Repository(tmp_path / "library")
    allow = ("-c", "protocol.file.allow=always")
    repo(*allow, "submodule", "add", str(library.root), "lib")
    repo("config", "submodule.recurse", "true")
    write(repo.root, {"lib/a.txt": "dirty"})
    agent = await repo.worked("one", {"new": "x"})
    assert (await merged(agent)).files == ["new"]
    assert (repo.root / "lib/a.txt").read_text() == "dirty"
    repo(*allow, "submodule", "update", "--init", at=agent.path)
    assert not await removed(agent)


async def test_a_diff_is_plain_whatever_the_configuration(repo):
    write(repo.folder, {".gitconfig": "[color]\nui=always\n[diff]\nnoprefix=true\nexternal=false\n"})
    agent = await repo.worked("one", {"sub/b.txt": "c\n"})
    patch, size = await diff(repo.git, agent.branch, agent.start, 0, 1000)
    assert patch.endswith(b"+++ b/sub/b.txt\n@@ -1 +1 @@\n-b\n+c\n")
    assert await diff(repo.git, agent.branch, agent.start, size - 3, 2) == (b"+c", len(patch))


async def test_an_agent_attached_later_builds_on_both_the_user_and_its_dependency(repo):
    write(repo.root, {"untracked": LINES})
    first = await repo.worked("first", {"untracked": edited(10)})
    write(repo.root, {"untracked": edited(20)})
    later = await snapshot(repo.git, first.base)
    second = await repo.worked("second", {"untracked": edited(10, 20, 30)}, later, [first])
    await merged(first, second)
    assert (repo.root / "untracked").read_text() == edited(10, 20, 30)


async def test_only_merged_or_discarded_work_is_removed(repo):
    base = await snapshot(repo.git)
    idle, by_us, by_hand, unwanted = [await repo.agent(name, base) for name in ("idle", "us", "hand", "no")]
    for agent in (by_us, by_hand, unwanted):
        write(agent.path, {agent.path.name: "x"})
        assert not await removed(agent)
        await agent.finish()
        assert not await removed(agent)
    await merged(by_us)
    repo("merge", by_hand.branch)
    async with trio.open_nursery() as nursery:
        for agent in (idle, by_us, by_hand):
            nursery.start_soon(removed, agent)
    assert repo("branch", "--format=%(refname:short)").split() == ["main", unwanted.branch]
    assert await removed(unwanted, discard=True)
    assert await removed(unwanted)
    assert repo("for-each-ref", "--format=%(refname)").split() == [
        "refs/heads/main",
        f"refs/meshfleet/base/{base}",
    ]
    assert "\n" not in repo("worktree", "list")
    assert list(idle.path.parent.iterdir()) == []


async def test_work_outside_a_sparse_checkout_arrives(repo):
    repo("sparse-checkout", "set", "elsewhere")
    agent = await repo.agent("one")
    assert await agent.finish() == ""
    await agent.finish({"sub/b.txt": "changed\n", "far/new": "new\n"})
    await merged(agent)
    assert contents(repo.root) == contents(agent.path)


async def test_a_change_hidden_from_git_is_never_overwritten(repo):
    agent = await repo.worked("one", {"sub/b.txt": "theirs\n"})
    for flag in ("assume-unchanged", "skip-worktree"):
        repo("update-index", f"--{flag}", "sub/b.txt")
        write(repo.root, {"sub/b.txt": "my settings\n"})
        with pytest.raises(GitError, match=r"sub/b\.txt"):
            await merged(agent)
        assert (repo.root / "sub/b.txt").read_text() == "my settings\n"
        repo("update-index", f"--no-{flag}", "sub/b.txt")
