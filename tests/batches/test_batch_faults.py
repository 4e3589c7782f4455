"""Batches as real processes: killed, out of disk, long, and on Ray. No row is lost or doubled."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from jiuzhang_cli.batches import cluster, ray_session
from jiuzhang_cli.batches.rows import Row
from jiuzhang_cli.errors import UsageError
from jiuzhang_cli.runtime.options import Options
from jiuzhang_cli.system import usable_cores
from tests.helpers.processes import JZ, PIPES, measured, results

ROWS = 600
OUT = Path("out.jsonl")


@pytest.fixture
def command(jz, llama):
    Path("rows.txt").write_text("".join(f"pond {n}\n" for n in range(ROWS)))
    return ["gen-text", "-m", str(llama), "--batch", "rows.txt", "-n", "24", "--temperature", "1", "--seed", "1"]


@pytest.fixture
def check_whole(jz, command):
    expected = [result["token_ids"] for result in results(jz(*command).text)]

    def check():
        assert [result["token_ids"] for result in results(OUT.read_bytes())] == expected

    return check


def wait_for_lines(file, count, process):
    deadline = time.monotonic() + 120
    while not (file.exists() and file.read_bytes().count(b"\n") >= count):
        assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
        time.sleep(0.005)


def test_kills_then_half_a_line_then_resume(jz, command, check_whole):
    for count, number in [(20, signal.SIGKILL), (150, signal.SIGTERM), (300, signal.SIGKILL)]:
        with subprocess.Popen([JZ, *command, "-o", OUT, "--resume"], **PIPES) as process:
            wait_for_lines(OUT, count, process)
            process.send_signal(signal.SIGSTOP)
            jz(*command, "-o", OUT, "--resume").refuses(2, "Another batch")
            process.send_signal(number), process.send_signal(signal.SIGCONT)
        assert process.returncode in (-9, 143)
    *kept, last = OUT.read_bytes().splitlines(keepends=True)
    OUT.write_bytes(b"".join(kept) + last[: len(last) // 2])
    jz(*command, "-o", OUT).refuses(2, "--resume")
    assert len(kept) < ROWS - 1 and jz(*command, "-o", OUT, "--resume").code == 0
    assert OUT.read_bytes().startswith(b"".join(kept))
    check_whole()


@pytest.mark.parametrize("mode", ["r+b", "wb"], ids=["in place", "emptied first"])
def test_weights_overwritten_during_a_batch_stop_it(jz, command, own_llama, mode):
    expected = results(jz(*command).text)
    weights = own_llama / "model.safetensors"
    content = weights.read_bytes()
    with subprocess.Popen([JZ, *command, "-m", own_llama, "-o", OUT], text=True, **PIPES) as process:
        wait_for_lines(OUT, 20, process)
        process.send_signal(signal.SIGSTOP)
        with weights.open(mode) as file:
            file.write(content[:-20_000] + bytes(20_000) if mode == "r+b" else b"")
        process.send_signal(signal.SIGCONT)
        stderr = process.communicate()[1]
    written = list(map(json.loads, OUT.read_bytes().splitlines()))
    assert process.returncode == 3 and "overwritten" in stderr and len(written) < ROWS
    assert all(result["token_ids"] == expected[result["index"]]["token_ids"] for result in written)


def with_disk_of(nbytes, *arguments):
    """Run under a limit on file size, which fails a write part of the way through, as a full disk does."""
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, nbytes))  # noqa: E731
    # Python would leave a module's bytecode cut short at the limit, and every later import of it would fail.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    finished = subprocess.run([JZ, *map(str, arguments)], preexec_fn=limit, env=environment, text=True, **PIPES)
    assert finished.returncode == 4 and finished.stderr.startswith("jz: Cannot") and finished.stderr.count("\n") == 1


def test_a_full_disk_leaves_whole_lines(jz, command, check_whole):
    with_disk_of(30_000, *command, "-o", OUT)
    assert OUT.read_bytes().endswith(b"}\n") and jz(*command, "-o", OUT, "--resume").code == 0
    check_whole()


@pytest.mark.parametrize("room", [10, 4000, 5200])
def test_an_input_that_cannot_be_copied_whole_is_not_run_in_part(command, room):
    assert Path("rows.txt").stat().st_size > room
    with_disk_of(room, *command)


def test_pictures_survive_a_full_disk_and_a_kill(jz, qwen):
    Path("rows.txt").write_text("".join(f"pond {n}\n" for n in range(12)))
    command = ["gen-image", "-m", str(qwen), "--batch", "rows.txt", "--size", "32x32", "--steps", "1", "--resume"]
    with_disk_of(1000, *command, "-o", "out")
    with subprocess.Popen([JZ, *command, "-o", "out"], **PIPES) as process:
        wait_for_lines(Path("out/results.jsonl"), 3, process)
        process.kill()
    Path("out/.00011.png.part").write_text("what a kill in the middle of a write leaves")
    assert jz(*command, "-o", "out").code == 0
    pictures = [Path(result["images"][0]["path"]) for result in results(Path("out/results.jsonl").read_bytes())]
    assert len(pictures) == 12 == len(list(Path("out").iterdir())) - 2
    assert all(file.read_bytes().endswith(b"IEND\xaeB`\x82") for file in pictures)


def test_memory_is_flat_from_200_rows_to_2000(llama, tmp_path):
    def peak(count):
        (tmp_path / "rows.txt").write_text("".join(f"{'pond ' * (n % 70)}{n}\n" for n in range(count)))
        options = ["--batch", tmp_path / "rows.txt", "-o", tmp_path / f"{count}.jsonl", "-n", 4, "--logprobs", 50]
        return measured("gen-text", "-m", llama, *options).peak_bytes

    assert peak(2000) < peak(200) + 8e6


@pytest.mark.skipif(usable_cores() < 2, reason="two workers need two cores")
def test_a_killed_ray_worker_loses_no_row_and_ray_stays_on_loopback(command, check_whole, among_code):
    options = ["-o", OUT, "--ray", "local", "--threads", str(usable_cores() // 2)]
    with subprocess.Popen([JZ, *command, *options], text=True, **PIPES) as process:
        wait_for_lines(OUT, 1, process)
        process.send_signal(signal.SIGSTOP)
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        titles = {member: " ".join(member.cmdline()) for member in family}
        sockets = [connection for member in family for connection in member.net_connections()]
        for worker in [member for member in family if titles[member].startswith("ray::JzWorker")][:1]:
            worker.kill()
        process.send_signal(signal.SIGCONT)
        stderr = process.communicate(timeout=240)[1]
    assert process.returncode == 0 and "workers: 1." not in stderr and "worker died" in stderr
    assert not any("dashboard.py" in title for title in titles.values())
    addresses = {ip_address(end.ip.removeprefix("::ffff:")) for s in sockets for end in (s.laddr, s.raddr) if end}
    assert addresses and all(address.is_loopback for address in addresses)
    assert not [member for member in psutil.wait_procs(family, timeout=20)[1] if member.status() != "zombie"]
    check_whole()


HOST = """
import sys
from jiuzhang_cli.batches.ray_session import connected
with connected("local") as ray:
    from ray.util.client.server.server import serve
    server = serve("127.0.0.1", int(sys.argv[1]), ray_connect_handler=lambda *_, **__: None)
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""


def test_a_cluster_that_is_already_running_sends_pictures_and_faults_back(jz, own_qwen, among_code):
    Path("rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "size": "33x33"}\n')
    command = ["gen-image", "-m", "../my qwen", "--batch", "rows.jsonl", "--size", "32x32", "--seed", "1", "-q"]
    environment = os.environ | ray_session.PRIVATE | {"RAY_AUTH_TOKEN": "5" * 64}
    assert jz(*command, "-o", "here").code == 1
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def run(folder, address, **variables):
        arguments = [JZ, *command, "-o", folder, "--ray", address]
        return subprocess.run(arguments, env=environment | variables, text=True, timeout=240, **PIPES)

    settings = {"env": environment, "stdin": subprocess.PIPE, "cwd": "/", "text": True, **PIPES}
    with subprocess.Popen([sys.executable, "-c", HOST, str(port)], **settings) as host:
        address = host.stdout.readline().strip()
        runs = {"direct": run("direct", address)}
        weights = own_qwen / "vae/diffusion_pytorch_model.safetensors"
        hidden = weights.rename("hidden")
        broken = run("broken", "auto", RAY_ADDRESS=address)
        hidden.rename(weights)
        runs["client"] = run("client", f"ray://127.0.0.1:{port}")  # last, as the host stops when its client leaves
    for folder, finished in runs.items():
        assert (finished.returncode, finished.stderr.count("\n")) == (1, 2), finished.stderr
        assert Path(folder, "00000.png").read_bytes() == Path("here/00000.png").read_bytes()
        assert results(Path(folder, "results.jsonl").read_bytes())[0]["model"] == "../my qwen"
    assert broken.returncode == 3 and broken.stderr.count("\n") == 1


def test_an_address_where_nothing_listens_is_refused_at_once(jz, command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        jz(*command, "--ray", f"127.0.0.1:{unused.getsockname()[1]}").refuses(4, "No Ray cluster")


def test_a_row_that_kills_its_workers_fails_alone():
    pool = cluster.WorkerPool(None, None, None, print)
    waiting, rows = pool.waiting, [Row({"index": n, "line": n + 1}) for n in range(2)]

    def die(task):
        return pool.after_death(task, RuntimeError("gone"))

    assert not die(cluster.Task(rows)) and not die(waiting.popleft())
    assert [task.rows for task in waiting] == [[rows[0]], [rows[1]]]
    assert "3 Ray workers died" in die(waiting.popleft())[0].result["error"] and len(waiting) == 1


def test_a_worker_for_each_card_or_group_of_cores():
    nodes = [{}, {"CPU": 32.0}, {"CPU": 12.0}]
    assert cluster.worker_resources(nodes, Options(device="cpu")) == ({"num_cpus": 8}, [0, 4, 1])
    assert cluster.worker_resources([*nodes, {"GPU": 2.0}], Options(device="auto")) == (
        {"num_cpus": 1, "num_gpus": 1},
        [0, 0, 0, 2],
    )
    with pytest.raises(UsageError, match="cuda"):
        cluster.worker_resources(nodes, Options(device="cuda"))
    with pytest.raises(UsageError, match="64 cores"):
        cluster.worker_resources(nodes, Options(threads=64))


def test_warnings_that_are_not_shown_are_counted(jz):
    Path("rows.txt").write_text("a zyzzyva\n" * 7)
    outcome = jz("gen-image", "--batch", "rows.txt", "-o", "out", "--steps", 1)
    count = sum(len(row["warnings"]) for row in results(Path("out/results.jsonl").read_bytes()))
    assert count >= 7 and f"Only 5 of {count} warnings are shown. All are in out/results.jsonl" in outcome.stderr
