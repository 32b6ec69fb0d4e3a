"""Two processes under `accelerate launch`, against one."""

import os
import socket
import subprocess
import sys
import time

import psutil
import pytest

# The second process stalls for good at its seventh photo of the run that writes to `broken`.
SCRIPT = """
import itertools, os, pathlib, sys, time
from ictlens.cli import main
from ictlens.engine.scene import Scene
count, start = itertools.count(1), Scene.__init__
def watched(*args, **options):
    with open(f"photos-{os.environ['RANK']}", "a") as log:
        log.write("." * (not arguments.endswith("|broken")))
    if arguments.endswith("|broken") and next(count) == 7 and os.environ["RANK"] == "1":
        pathlib.Path("stalled", str(os.getpid())).touch()
        time.sleep(600)
    start(*args, **options)
Scene.__init__ = watched
for arguments in sys.argv[1:]:
    try:
        main(arguments.split("|"))
    except SystemExit as ended:
        assert not ended.code
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="starts processes as on a cluster")


def launch(folder, *runs):
    (folder / "script.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--multi_gpu", "--num_processes", "2", "--main_process_port", str(port)]
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, "script.py"]
    command += ["|".join(map(str, run)) for run in runs]
    return subprocess.Popen(command, cwd=folder, env={**os.environ, "OMP_NUM_THREADS": "1"})


def contents(path):
    files = sorted(path.rglob("*.json*")) if path.is_dir() else [path]
    return [file.read_bytes() for file in files if file.name != "seconds.json"]


def test_two_processes_write_what_one_does_and_a_kill_loses_nothing(cli, commands, tmp_path):
    cli("questions", tmp_path / "a" / "instances.json", "--out", tmp_path / "many.jsonl")
    scoring = [*commands["eval"][:3], "--steering", tmp_path / "given.safetensors", "--protocol", "paper"]
    (tmp_path / "idea.py").write_text('mine = [("blocks.1.hook_mlp_out", lambda x, hook: -x)]')
    runs = {
        "own": [*commands["eval"][:-2], "--method", f"{tmp_path / 'idea.py'}:mine", "--method", "pai", "--limit", 3],
        "fit": commands["fit"],
        "sweep": commands["sweep"],
        "captions": [*commands["eval"], "--chair", tmp_path / "b" / "instances.json", "--max-new-tokens", 5],
        "eval": [*scoring, "--images", tmp_path / "a" / "images", "--questions", tmp_path / "many.jsonl"],
    }
    for name, run in runs.items():
        cli(*run, "--out", tmp_path / f"one-{name}")
    (stalled := tmp_path / "stalled").mkdir()
    shared = ([*run, "--out", f"two-{name}"] for name, run in runs.items())
    with launch(tmp_path, *shared, [*runs["eval"], "--out", "broken"]) as both:
        while not any(stalled.iterdir()) and both.poll() is None:
            time.sleep(0.05)
        psutil.Process(int(next(stalled.iterdir()).name)).kill()
    for name in runs:
        assert contents(tmp_path / f"two-{name}") == contents(tmp_path / f"one-{name}") != []
    assert min((tmp_path / f"photos-{rank}").stat().st_size for rank in (0, 1)) >= 20

    written, whole = ((tmp_path / each / "answers/many/ict.jsonl").read_bytes() for each in ("broken", "one-eval"))
    assert both.returncode and written.count(b"\n") > 8 and written != whole and whole.startswith(written)
    cli(*runs["eval"], "--out", tmp_path / "broken")
    assert contents(tmp_path / "broken") == contents(tmp_path / "one-eval")
