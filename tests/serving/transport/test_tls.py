"""TLS between hosts, with real certificates."""

import pytest
import trustme

from tests.hosts import SECRET, Job
from tests.scripted_server import PROGRAM, write_scripted_model
from tests.waiting import wait_for


def environment(folder, authority, trusted):
    folder.mkdir()
    authority.issue_cert("any.example").private_key_and_cert_chain_pem.write_to_path(folder / "own.pem")
    trusted.cert_pem.write_to_path(folder / "ca.pem")
    files = {"MESHSERVE_CLUSTER_CERTFILE": folder / "own.pem", "MESHSERVE_CLUSTER_CA_CERTS": folder / "ca.pem"}
    return SECRET | {name: str(file) for name, file in files.items()}


@pytest.mark.slow
def test_only_a_host_that_the_authority_has_signed_joins(tmp_path):
    ours = trustme.CA()
    (tmp_path / "model").mkdir()
    with Job(write_scripted_model(tmp_path / "model"), "-dp", 2, program=PROGRAM) as job:
        leader = job.start(0, env=environment(tmp_path / "leader", ours, ours))
        job.start(1)
        job.assert_all_fail_with(".*only one of the two ends has MESHSERVE_CLUSTER_CERTFILE set", ranks=[1])
        job.start(1, env=environment(tmp_path / "stranger", trustme.CA(), ours))
        job.assert_all_fail_with(".*refused while joining: TLS failed", ranks=[1])
        wait_for(lambda: "Turned 127.0.0.1 away: TLS failed" in leader.log)
        job.start(1, env=environment(tmp_path / "follower", ours, ours))
        client = job.client()
        assert [client.generate(f"[[{word}]]").outputs[0].text for word in ("One", "Two")] == ["One", "Two"]
