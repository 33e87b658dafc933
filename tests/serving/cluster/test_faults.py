"""Each fault ends every process, with a last line that names the host, the phase and the cause."""

import os
import re
import shutil
import signal
import socket
import time

import grpc
import pytest
from safetensors.numpy import load_file, save_file

from meshserve import EngineError, SamplingParams
from tests.hosts import ONE_ROW, Cable, Job, needs_namespaces, worker_pids
from tests.slow_storage import STALLED
from tests.waiting import wait_for

HOST = re.escape(socket.gethostname())
RANK_0, RANK_1 = (rf"rank {rank} \({HOST}\)" for rank in (0, 1))
# Far more than any test waits for.
ENDLESS = SamplingParams(n=1024, max_tokens=200, ignore_eos=True)


@pytest.fixture
def job(tiny_model):
    with Job(tiny_model("llama3"), "-tp", 2, "--step-timeout", 4, *ONE_ROW) as job:
        yield job


def generating(job, **followers):
    job.start(0), job.start(1, **followers)
    stream = job.client().stream("Hello", ENDLESS)
    next(stream)
    return stream


def assert_fails_with(stream, pattern):
    with pytest.raises(grpc.RpcError) as raised:
        list(stream)
    assert raised.value.code() == grpc.StatusCode.UNAVAILABLE
    assert re.search(pattern, raised.value.details())


@pytest.mark.parametrize(
    ("present", "message"),
    [
        (0, r"rank 1 \(never heard from\): did not join within 2 s"),
        (1, r"rank 0 \(127.0.0.1\): no answer on port \d+ within 2 s"),
    ],
)
def test_a_host_never_comes(job, present, message):
    job.start(present, "--startup-timeout", 2)
    job.assert_all_fail_with(message)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param("raises", "the engine failed in decode step 5: ZeroDivisionError", marks=pytest.mark.older_jax),
        pytest.param(
            "skips a step",
            "the engine failed in decode step 6: RuntimeError: step 5 was skipped",
            marks=pytest.mark.slow,
        ),
        pytest.param("hangs", "no progress for 4 s in decode step 5", marks=pytest.mark.slow),
    ],
)
def test_a_follower_goes_wrong_in_a_step(job, fault, cause):
    assert_fails_with(generating(job, fault=fault), f"{RANK_1}: {cause}")
    job.assert_all_fail_with(f"{RANK_1}: {cause}")
    if fault == "hangs":
        assert re.search(rf"(?s)The stacks of {RANK_1}.*faults.py", job.hosts[0].log)


@pytest.mark.slow
def test_a_followers_engine_is_frozen(job):
    stream = generating(job)
    os.kill(*worker_pids(job.hosts[1]), signal.SIGSTOP)
    reason = rf"{RANK_1}: no answer for 4 s in \w+ step \d+$"
    assert_fails_with(stream, reason)
    job.assert_all_fail_with(reason)
    assert re.search(rf"(?s)The stacks of {RANK_1}.*executor.py", job.hosts[0].log)


@pytest.mark.parametrize(
    ("victim", "whole_host", "reason"),
    [
        pytest.param(1, False, f"{RANK_1}: the engine process was killed by SIGKILL", marks=pytest.mark.slow),
        pytest.param(1, True, f"{RANK_1}: its connection closed", marks=pytest.mark.slow),
        pytest.param(0, True, r"rank 0 \(127.0.0.1\): its connection closed", marks=pytest.mark.slow),
    ],
    ids=["a follower's engine", "a follower", "the leader"],
)
def test_a_process_is_killed(job, victim, whole_host, reason):
    stream = generating(job)
    host = job.hosts[victim]
    os.kill(host.process.pid if whole_host else worker_pids(host)[0], signal.SIGKILL)
    assert_fails_with(stream, reason if victim else "")
    job.assert_all_fail_with(reason, ranks=[1 - victim] if whole_host else None)
    assert host.wait_for_exit() != 0


@pytest.mark.slow
@needs_namespaces
def test_the_link_is_cut(tiny_model):
    flags = "-tp", 2, "--step-timeout", 4, *ONE_ROW
    with Cable() as cable, Job(tiny_model("llama3"), *flags, address=Cable.ADDRESSES[0]) as job:
        leader, _ = (job.start(rank, prefix=cable.prefix(rank)) for rank in (0, 1))
        job.client()
        assert cable.post(leader.url, {"prompt": "Hello", "max_tokens": 4}).communicate()[0].strip() == "200"
        cable.cut()
        assert cable.post(leader.url, {"prompt": "Hello"}).communicate()[0].strip() == "503"
        # Its last heartbeat may come from a step of the first request.
        job.assert_all_fail_with(r"rank 1 \(host-b\): no answer for 4 s in \w+ step \d+", ranks=[0])
        job.assert_all_fail_with(r"rank 0 \(10.77.0.1\): no answer for 4 s", ranks=[1])


@pytest.mark.slow
def test_storage_stalls_on_one_rank(job):
    job.start(0), job.start(1, "--load-timeout", 2, fault="stalled storage")
    job.assert_all_fail_with(
        rf"{RANK_1}: the engine failed while loading the model: .*model.safetensors: no data for 2 s"
    )


@pytest.mark.slow
def test_a_slow_load_and_an_idle_spell_are_no_fault(job):
    # The load takes 8 s.
    job.start(1, fault="slow storage")
    wait_for(lambda: "Joining" in job.hosts[1].log)
    job.start(0, "--startup-timeout", 5)
    client = job.client()
    time.sleep(6)
    assert client.generate("Hello", SamplingParams(max_tokens=2, ignore_eos=True)).outputs[0].finish_reason == "length"


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_sigterm_in_the_middle_of_a_load(job, rank):
    job.start(0), job.start(1, fault="stalled storage")
    wait_for(lambda: STALLED in job.hosts[1].log, seconds=120)
    job.hosts[rank].process.terminate()
    if rank:
        job.assert_all_fail_with(f"{RANK_1}: stopped by SIGTERM while loading the model")
    else:
        assert [host.wait_for_exit() for host in job.hosts.values()] == [0, 0]


def test_other_settings_and_another_model_are_refused_by_name(job, tiny_model):
    job.start(0), job.start(1, "--block-size", 32, model=tiny_model("llama2"))
    job.assert_all_fail_with(
        f"{RANK_1}: refused while joining: .*config.json is .*; block_size is 32 there, but 16 on rank 0"
    )
    assert "engine process" not in job.hosts[0].log


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [("-tp", 2), ("-tp", 1, "-dp", 2)], ids=["in one replica", "in two"])
def test_other_weights_under_the_same_config_are_refused(job, tiny_model, tmp_path, sizes):
    file = shutil.copytree(tiny_model("llama3"), tmp_path / "tuned") / "model.safetensors"
    save_file({name: -tensor for name, tensor in load_file(file).items()}, file)
    job.start(0, *sizes), job.start(1, *sizes, model=file.parent)
    job.assert_all_fail_with(r"rank \d .*a sample of the weights is .*, but .* on rank \d")
    assert "-dp" in sizes or "Loading weights" not in job.hosts[0].log


def test_a_stranger_is_turned_away_and_ends_nothing(job):
    leader = job.start(0)
    job.start(1, env={"MESHSERVE_CLUSTER_SECRET": "a guess"})
    job.assert_all_fail_with(f"{RANK_1}: refused while joining: MESHSERVE_CLUSTER_SECRET is not rank 0's", ranks=[1])
    with socket.create_connection(("127.0.0.1", job.port)) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
    job.start(1)
    wait_for(lambda: "Host 1 has joined" in leader.log)
    assert "Turned 127.0.0.1 away" in leader.log
    assert "known to every host" not in leader.log


@pytest.mark.slow
def test_sigusr1_dumps_every_rank_and_disturbs_none(job):
    stream = generating(job)
    leader = job.hosts[0]
    leader.process.send_signal(signal.SIGUSR1)
    for rank in (RANK_0, RANK_1):
        wait_for(lambda rank=rank: re.search(rf"The stacks of {rank}, .*\n(.|\n)*rank_process.py", leader.log))
    assert next(stream).outputs


@pytest.mark.parametrize(
    ("blocked", "reason"),
    [
        ("engine.worker.worker.Worker.forward", "1 s in prefill step 1"),
        ("engine.scheduler.scheduler.Scheduler.schedule", "1 s in the scheduler"),
        ("engine.worker.programs.compile_for", "4 s while compiling"),
    ],
)
def test_a_hang_in_the_python_api_is_an_exception(open_llm, monkeypatch, caplog, blocked, reason):
    with open_llm(step_timeout=1, startup_timeout=4) as llm:
        monkeypatch.setattr(f"meshserve.serving.{blocked}", lambda *_: time.sleep(20))
        for _ in range(2):
            with pytest.raises(EngineError, match=f"{RANK_0}: no progress for {reason}"):
                llm.generate("Hello")
    assert "The engine is stuck here" in caplog.text


def test_a_hang_while_starting_in_the_python_api_is_an_exception(open_llm, monkeypatch):
    monkeypatch.setattr("meshserve.serving.engine.startup.choose_kernels", lambda *_: time.sleep(10))
    with pytest.raises(EngineError, match=f"{RANK_0}: no progress for 3 s while checking the kernels"):
        open_llm(startup_timeout=3)


@pytest.mark.slow
def test_a_followers_fault_leaves_the_interpreter_running(job, open_llm, llm, monkeypatch):
    monkeypatch.setenv("MESHSERVE_CLUSTER_SECRET", "known to every host\n")
    job.start(1, fault="raises")
    with (
        open_llm(tensor_parallel_size=2, nnodes=2, master_port=job.port, max_num_seqs=1) as across,
        pytest.raises(EngineError, match=f"{RANK_1}: the engine failed in decode step 5"),
    ):
        across.generate("Hello", SamplingParams(ignore_eos=True))
    job.assert_all_fail_with(RANK_1)
    assert llm.generate("Hello")[0].finished
