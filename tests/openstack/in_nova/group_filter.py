"""GroupFilter in Nova's real scheduler, over a fleet of hosts that exist only as records."""

# Nova's environment has no pytest.
# ruff: noqa: PT009, PT027

import json
import uuid

from nova import context, exception, objects, test
from nova.scheduler import manager
from nova.scheduler.client import report
from nova.tests.functional import fixtures
from oslo_messaging import ExpectedException

from reserver.nova import MAX_CLAIMS, GroupFilter

FLEET = 4 * MAX_CLAIMS
FILTERS = ["ServerGroupAntiAffinityFilter", "ServerGroupAffinityFilter"]


class Scheduling(test.TestCase):
    """No server is ever built, so Nova knows no host of any group, as in a race."""

    def setUp(self):
        super().setUp()
        self.flags(enabled_filters=FILTERS, group="filter_scheduler")
        self.flags(notification_format="unversioned", group="notifications")
        self.placement = self.useFixture(fixtures.PlacementFixture()).api
        self.context = context.RequestContext("user", "project", is_admin=True)
        self.scheduler = manager.SchedulerManager()
        self.providers, self.claims, self.look_ups = {}, [], []
        self.before_claim = lambda: None
        put = report.SchedulerReportClient._put_allocations
        get = report.SchedulerReportClient.get_allocations_for_consumer

        def claim(client, ctx, consumer, payload, **kwargs):
            rival, self.before_claim = self.before_claim, lambda: None
            rival()
            self.claims.append(consumer)
            return put(client, ctx, consumer, payload, **kwargs)

        def look_up(client, ctx, consumer):
            self.look_ups.append(consumer)
            return get(client, ctx, consumer)

        client = "nova.scheduler.client.report.SchedulerReportClient"
        self.stub_out(f"{client}._put_allocations", claim)
        self.stub_out(f"{client}.get_allocations_for_consumer", look_up)

    def add_hosts(self, count, hypervisor="fake"):
        """The weighers prefer lower numbers, and only the last host has room for 100 VCPU."""
        for number in range(count):
            name, memory = f"host{number}", 100_000 - 100 * number
            self.providers[name] = provider = str(uuid.uuid4())
            objects.Service(
                self.context, host=name, binary="nova-compute", topic="compute"
            ).create()
            node = {"uuid": provider, "host": name, "hypervisor_hostname": name, "cpu_info": ""}
            node |= {"hypervisor_type": hypervisor, "hypervisor_version": 1}
            node |= {"supported_hv_specs": [], "stats": {}, "host_ip": "127.0.0.1"}
            node |= {"vcpus": 50, "memory_mb": memory, "local_gb": 9}
            node |= {"vcpus_used": 0, "memory_mb_used": 0, "local_gb_used": 0}
            objects.ComputeNode(self.context, free_ram_mb=memory, free_disk_gb=9, **node).create()
            self.placement.post("/resource_providers", {"name": name, "uuid": provider})
            totals = {"VCPU": 200 if number == count - 1 else 50, "MEMORY_MB": memory}
            inventories = {key: {"total": total} for key, total in totals.items()}
            body = {"resource_provider_generation": 0, "inventories": inventories}
            answer = self.placement.put(f"/resource_providers/{provider}/inventories", body)
            self.assertEqual(200, answer.status)
            body = {"resource_provider_generation": 1, "traits": ["OWNER_NOVA"]}
            self.placement.put(f"/resource_providers/{provider}/traits", body, version="1.6")

    def group(self, policy, **rules):
        group = objects.InstanceGroup(self.context, name="group", policy=policy, _rules=rules)
        group.project_id, group.user_id = "project", "user"
        group.create()
        return group.uuid

    def request(self, group, vcpus=1, count=1):
        """The spec and the servers, as the conductor would send them now."""
        servers = [str(uuid.uuid4()) for _ in range(count)]
        flavor = objects.Flavor(name="f", vcpus=vcpus, memory_mb=1, root_gb=0, extra_specs={})
        flavor.ephemeral_gb = flavor.swap = 0
        if group:
            objects.InstanceGroup.add_members(self.context, group, servers)
            group = objects.InstanceGroup.get_by_uuid(self.context, group)
            group.hosts = []
        hints = {"scheduler_hints": {"group": group.uuid}} if group else {}
        spec = objects.RequestSpec.from_components(
            self.context, servers[0], {}, flavor, None, None, hints, group, None, user_id="user"
        )
        spec.requested_resources, spec.is_bfv, spec.num_instances = [], False, count
        return spec, servers

    def select(self, request):
        """For each server, its selection and then its alternates."""
        spec, servers = request
        return self.scheduler.select_destinations(
            self.context,
            spec_obj=spec,
            instance_uuids=servers,
            return_objects=True,
            return_alternates=True,
        )

    def hosts(self, request):
        return [each[0].service_host for each in self.select(request)]

    def stamps(self, request):
        """The stamp of each selection and alternate."""
        found = [
            json.loads(one.allocation_request) for each in self.select(request) for one in each
        ]
        return [{k: v for k, v in each["mappings"].items() if k != ""} for each in found]

    def claims_of(self, request):
        return sum(each in request[1] for each in self.claims)

    def assert_no_valid_host(self, request):
        error = self.assertRaises(ExpectedException, self.select, request)
        self.assertIsInstance(error.exc_info[1], exception.NoValidHost)


class OnAnyPlacement(Scheduling):
    """These must also pass against OpenStack's own Placement."""

    def test_claims_and_alternates_name_the_group_and_its_members(self):
        self.add_hosts(4)
        for policy, rules, key in [
            ("affinity", {}, "_group_affinity_1"),
            ("anti-affinity", {}, "_group_anti-affinity_1"),
            ("anti-affinity", {"max_server_per_host": "3"}, "_group_anti-affinity_3"),
            ("anti-affinity", {"max_server_per_host": "9" * 70}, "_group_anti-affinity_999999999"),
        ]:
            group = self.group(policy, **rules)
            request = self.request(group)
            expected = {key: [group], "_group_members": request[1]}
            self.assertEqual([expected] * 3, self.stamps(request))

    def test_a_group_with_no_members_lists_none(self):
        self.add_hosts(1)
        request = self.request(group := self.group("anti-affinity"))
        request[0].instance_group.members = []
        self.assertEqual([{"_group_anti-affinity_1": [group]}], self.stamps(request))

    def test_soft_groups_and_no_group_are_not_stamped(self):
        self.add_hosts(1)
        for group in None, self.group("soft-affinity"), self.group("soft-anti-affinity"):
            self.assertEqual([{}], self.stamps(self.request(group)))

    def test_ironic_nodes_are_not_stamped(self):
        self.add_hosts(1, "ironic")
        self.assertEqual([{}], self.stamps(self.request(self.group("affinity"))))

    def test_the_weighers_choose_from_the_whole_fleet(self):
        self.add_hosts(FLEET)
        group = self.group("affinity")
        for _ in range(5):
            self.request(group)
        request = self.request(group)
        chosen = [each.service_host for each in self.select(request)[0]]
        self.assertEqual(["host0", "host1", "host2"], chosen)
        # A server that wins asks about no other member.
        self.assertEqual((request[1], request[1]), (self.claims, self.look_ups))

    def test_the_filter_refuses_to_come_before_another(self):
        self.flags(enabled_filters=["GroupFilter", *FILTERS], group="filter_scheduler")
        self.assertIn("must come last", str(self.assertRaises(ValueError, GroupFilter)))


class OnTheLedger(Scheduling):
    def test_a_losing_affine_server_goes_straight_to_the_winner(self):
        self.add_hosts(FLEET)
        last, group = f"host{FLEET - 1}", self.group("affinity")
        loser = self.request(group)
        # The winner has another flavor, and joins the group after the loser's filters have run.
        self.before_claim = lambda: self.assertEqual([last], self.hosts(self.request(group, 100)))
        self.assertEqual([last], self.hosts(loser))
        self.assertEqual(2, self.claims_of(loser))

        several = self.request(group, count=3)
        self.assertEqual([last] * 3, self.hosts(several))
        self.assertEqual(1 + 3, self.claims_of(several))

    def test_a_losing_affine_server_that_cannot_join_the_winner_gives_up(self):
        self.add_hosts(FLEET)
        group = self.group("affinity")
        self.assertEqual(["host0"], self.hosts(self.request(group, 50)))
        loser = self.request(group)
        self.assert_no_valid_host(loser)
        self.assertEqual(1, self.claims_of(loser))

    def test_a_winner_that_nova_has_forgotten_costs_a_bounded_number_of_claims(self):
        self.add_hosts(FLEET)
        group = self.group("affinity")
        winner = self.request(group, 100)
        self.select(winner)
        objects.InstanceGroup.destroy_members_bulk(self.context, winner[1])
        loser = self.request(group)
        self.assert_no_valid_host(loser)
        self.assertEqual(MAX_CLAIMS, self.claims_of(loser))

    def test_an_affine_server_that_loses_only_room_takes_the_next_host(self):
        self.add_hosts(3)
        self.before_claim = lambda: self.select(self.request(None, 50))
        self.assertEqual(["host1"], self.hosts(self.request(self.group("affinity"))))

    def test_anti_affine_servers_fill_each_host_to_the_groups_limit(self):
        self.add_hosts(2)
        group = self.group("anti-affinity", max_server_per_host="2")
        hosts = [self.hosts(self.request(group))[0] for _ in range(4)]
        self.assertEqual(["host0", "host0", "host1", "host1"], hosts)
        self.assert_no_valid_host(self.request(group))
