import random
import shutil
from dataclasses import replace

import pytest
import trio
from repositories import LINES, Agent, Repository, contents, edited, write

from meshfleet.fleets.git import Git, GitError, find_root
from meshfleet.fleets.worktrees import branch_name, snapshot


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path)


async def test_find_root(repo, tmp_path):
    assert await find_root(str(repo.root / "sub"), repo.env | {"GIT_DIR": "/nowhere"}) == str(repo.root)
    assert (
        await find_root(str(tmp_path), repo.env | {"GIT_CEILING_DIRECTORIES": str(tmp_path.parent)}) is None
    )
    assert await find_root(str(repo.root), {"PATH": str(tmp_path)}) is None
    (repo.root / ".git" / "config").write_text("[broken")
    with pytest.raises(GitError, match="bad config"):
        await find_root(str(repo.root), repo.env)


async def test_an_old_git_is_named(repo, tmp_path):
    write(tmp_path, {"git": "#!/bin/sh\necho git version 2.34.1\n"})
    (tmp_path / "git").chmod(0o755)
    with pytest.raises(GitError, match=r"need git 2\.38 or later, not git version 2\.34\.1"):
        await snapshot(Git(str(repo.root), {"PATH": str(tmp_path)}, 0o022))


def test_any_label_gives_a_valid_branch_of_its_own(repo):
    assert branch_name("1a2b3c4d-5e", "x", "Café Reviewer").startswith("meshfleet/1a2b3c4d/cafe-reviewer-")
    rng = random.Random(1)
    pieces = [*"./\\~^:?*[ -\0\n\ud800", "..", ".lock", "@{", "评审", "HEAD", "a" * 300]
    labels = ["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(40)]
    names = {branch_name(label, str(n), label) for n, label in enumerate(labels)}
    assert len(names) == len(labels)
    for name in names:
        repo("branch", name)


async def test_an_agent_starts_from_uncommitted_changes_and_the_checkout_is_untouched(repo):
    assert await snapshot(repo.git) == repo("rev-parse", "HEAD")
    write(repo.root, {"a.txt": "staged"})
    repo("add", "a.txt")
    write(
        repo.root, {"a.txt": "unstaged", "new": "new", "sub/b.txt": None, "x.log": "ignored", "inner/f": ""}
    )
    repo("init", "inner")
    before = repo.state()
    base = await snapshot(repo.git)
    repo("gc", "--prune=now")
    agent = await repo.agent("one", base)
    assert contents(agent.path) == {name: before[0][name] for name in ("a.txt", "new", ".gitignore")}
    assert await agent.finish() == ""
    assert await agent.finish({"new": "more\n"}) == "1 file changed, 1 insertion(+), 1 deletion(-)"
    assert repo.state() == before


@pytest.mark.parametrize("files", [{}, {"first": "1\n"}])
async def test_a_repository_with_no_commit(tmp_path, files):
    repo = Repository(tmp_path, {})
    write(repo.root, files)
    agent = await repo.worked("one", {"second": "2\n"})
    assert repo("ls-tree", "--name-only", agent.branch).split() == [*files, "second"]
    assert not (repo.root / ".git/index").exists()


async def test_hooks_signing_and_a_hooks_environment_have_no_effect(repo, tmp_path):
    hooks = ["pre-commit", "post-commit", "post-checkout", "reference-transaction", "post-index-change", "fs"]
    for hook in hooks:
        write(repo.root, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch '{tmp_path}/ran'\nexit 1\n"})
        (repo.root / ".git/hooks" / hook).chmod(0o755)
    config = "[commit]\ngpgSign=true\n[gpg]\nprogram=false\n[user]\nuseConfigOnly=true\n[core]\n"
    write(tmp_path, {".gitconfig": f"{config}fsmonitor='{repo.root}/.git/hooks/fs'\nsplitIndex=true\n"})
    write(repo.root, {"dirty": "x"})
    index = repo.root / ".git/index"
    before = index.read_bytes()
    env = repo.env | {"GIT_DIR": str(repo.root / ".git"), "GIT_INDEX_FILE": str(index)}
    agent = await repo.agent("one", git=replace(repo.git, env=env, umask=0o002))
    assert (agent.path / "a.txt").stat().st_mode & 0o777 == 0o664
    assert await agent.finish({"c": "c\n"}) == "1 file changed, 1 insertion(+)"
    assert not (tmp_path / "ran").exists()
    assert index.read_bytes() == before


async def test_a_dependant_starts_from_merged_work_and_keeps_its_start(repo):
    one = await repo.worked("one", {"a.txt": edited(1)})
    two = await repo.worked("two", {"a.txt": edited(50)})
    last = await repo.agent("last", parents=[one, two])
    assert (last.path / "a.txt").read_text() == edited(1, 50)
    start = last.start
    write(last.path, {"draft": "kept"})
    await one.finish({"later": "x"})
    assert await last.prepare() == start
    assert await last.finish() == "1 file changed, 1 insertion(+)"
    shutil.rmtree(last.path)
    assert await last.prepare() == start
    assert (last.path / "draft").read_text() == "kept"


async def test_conflicting_dependencies_are_named_and_can_be_reconciled(repo):
    one = await repo.worked("one", {"sub/b.txt": "one\n"})
    two = await repo.worked("two", {"sub/b.txt": "two\n"})
    with pytest.raises(GitError, match=rf"conflicts in sub/b\.txt: {two.branch} against {one.branch}"):
        await repo.agent("last", parents=[one, two])
    await two.finish({"sub/b.txt": "one\n"})
    assert ((await repo.agent("last", parents=[one, two])).path / "sub/b.txt").read_text() == "one\n"


async def test_prepare_and_commit_can_be_stopped_before_any_git_command(repo, monkeypatch):
    parent = await repo.worked("parent", {"p": "p"})
    run_process, countdown = trio.run_process, 0

    class Killed(BaseException):
        pass

    async def dying(*args, **options):
        nonlocal countdown
        countdown -= 1
        if countdown == 0:
            raise Killed
        return await run_process(*args, **options)

    async def kill_then_repeat(step, at):
        nonlocal countdown
        countdown = at
        try:
            await step()
        except Killed:
            return await step()
        countdown = 0
        return None

    monkeypatch.setattr(trio, "run_process", dying)
    for at in range(1, 100):
        agent = Agent(repo.git, repo.folder / "worktrees" / f"n{at}", parent.base, [parent])
        start = await kill_then_repeat(agent.prepare, at)
        assert contents(agent.path) == contents(parent.path)
        write(agent.path, {"mine": "x\n"})
        stat = await kill_then_repeat(agent.finish, at)
        assert repo("diff", "--name-only", parent.branch, agent.branch) == "mine"
        if start is None and stat is None:
            break
    assert 10 < at < 99
    assert repo("worktree", "list").count("\n") == at + 1


async def test_a_folder_of_someone_elses_is_never_cleared(repo):
    write(repo.folder, {"worktrees/one/precious": "x"})
    with pytest.raises(GitError, match="did not put there"):
        await repo.agent("one")
    assert (repo.folder / "worktrees/one/precious").exists()


@pytest.mark.parametrize(
    "mess",
    [
        "git add -A && git commit -m mine",
        "git switch -c other && git add -A && git commit -m mine",
        "git switch --orphan fresh && git checkout $START -- .",
        "git add -A && git commit --amend -m rewritten",
        "git checkout --detach main",
        "git switch -c other && git branch -D $BRANCH",
        "git add -A && git commit -m mine && git switch --detach $START",
        'touch "$(git rev-parse --git-dir)/index.lock"',
        "rm .git",
        "rm .git && git init",
        "git init made",
    ],
)
async def test_whatever_an_agent_does_with_git_its_work_reaches_its_branch(repo, mess):
    write(repo.root, {"a.txt": edited(3)})
    agent = await repo.agent("one")
    write(agent.path, {"made/work": "done\n"})
    script = f"START={agent.start} BRANCH={agent.branch}; {mess}"
    repo("-c", f"alias.mess=!unset GIT_DIR; {script}", "mess", at=agent.path)
    assert await agent.finish() == "1 file changed, 1 insertion(+)"
    tip = repo("rev-parse", agent.branch)
    assert repo("show", f"{tip}:made/work") == "done"
    assert repo("merge-base", tip, agent.start) == agent.start
    assert (agent.path / "a.txt").read_text() == edited(3)
    await agent.finish()
    assert repo("rev-parse", agent.branch) == tip


@pytest.mark.parametrize("operation", ["merge", "rebase", "cherry-pick"])
async def test_an_unfinished_operation_is_committed_as_it_stands(repo, operation):
    peer = await repo.worked("peer", {"sub/b.txt": "peer\n"})
    agent = await repo.worked("one", {"sub/b.txt": "mine\n"})
    repo(operation, peer.branch, at=agent.path, check=False)
    await agent.finish()
    assert {"peer", "mine", "======="} < set(repo("show", f"{agent.branch}:sub/b.txt").splitlines())
    assert repo("status", at=agent.path) == f"On branch {agent.branch}\nnothing to commit, working tree clean"


async def test_an_agents_own_fleet_starts_from_its_worktree(repo):
    outer = await repo.agent("outer")
    write(outer.path, {"draft": "x"})
    root = await find_root(str(outer.path / "sub"), repo.env)
    inner = await repo.agent("inner", git=replace(repo.git, root=root))
    assert contents(inner.path) == contents(outer.path)
    assert (inner.path / "a.txt").read_text() == LINES
