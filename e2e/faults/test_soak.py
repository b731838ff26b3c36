import pytest

from e2e.faults.soak import Soak


@pytest.mark.slow_in_vm
def test_thirty_seconds_of_churn_and_faults_end_as_a_fresh_sync_would(net, cluster, relay, start_proxy):
    soak = Soak(net, cluster, relay, start_proxy(kubeconfig=relay.kubeconfig), seed=1)
    print(soak.run(seconds=30))
    assert soak.done["changes"] > 100
