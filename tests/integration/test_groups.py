"""Groups, raced through real daemons."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.integration.cloud import hosts, running

HOSTS = [f"host-{n:02}" for n in range(64)]
MEMBER = {"resources": {"VCPU": 1}, "group": {"name": "ring", "policy": "anti-affinity"}}


def test_64_anti_affine_boots_at_once_take_64_hosts_and_the_65th_is_refused(tmp_path):
    with running(tmp_path, {}) as cloud:
        workers = [cloud.worker(name) for name in "abc"]
        cloud.ready(*workers, cloud.compute("rack", hosts(*HOSTS)))
        client, together = cloud.client(), threading.Barrier(len(HOSTS))
        client.host_list()  # connected before the race

        def boot(_):
            together.wait()
            return client.boot(MEMBER)

        with ThreadPoolExecutor(len(HOSTS)) as pool:
            boots = list(pool.map(boot, HOSTS))
        assert [(each.state, each.reason) for each in boots] == [("committed", None)] * 64
        assert [len(each.claims) for each in boots] == [1] * 64
        assert sorted(each.instances[0].host for each in boots) == HOSTS
        writers = {int(each.history[0].by.rpartition("-")[2]) for each in boots}
        assert writers == {each.pid for each in workers}

        extra = client.boot(MEMBER)
        assert (extra.state, extra.cause, extra.claims) == ("reverted", "no-capacity", ())
        assert "'ring'" in extra.reason
        guests = sorted((each["host"], each["state"]) for each in cloud.guests())
        assert guests == [(host, "running") for host in HOSTS]
        assert client.audit().findings == ()
