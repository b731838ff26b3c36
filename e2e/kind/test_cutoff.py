"""A node that is cut off goes on being listed in EndpointSlices for most of a minute."""

import pytest

from e2e.kind.cutoff import Experiment, until_kubernetes_notices


def test_with_ejection_no_connection_fails_when_a_node_is_cut_off_and_it_serves_again_later(cluster):
    cluster.use_kpx()
    experiment = Experiment(cluster)
    counts = experiment.count(lambda seconds: seconds >= 12)
    assert not experiment.kubernetes_has_noticed()
    assert (counts.connections, counts.failed) == (120, 0)
    assert counts.slowest >= 1  # some did draw the lost endpoint, and were sent again
    experiment.wait_for_both_endpoints()


@pytest.mark.long
def test_until_kubernetes_notices_kube_proxy_fails_half_of_the_connections_and_kpx_none(cluster):
    cluster.use_kube_proxy()
    theirs = until_kubernetes_notices(cluster)
    cluster.use_kpx()
    ours = until_kubernetes_notices(cluster)
    assert theirs.failed > theirs.connections / 3, theirs
    assert ours.failed == 0, ours
    assert ours.seconds > 20, ours
