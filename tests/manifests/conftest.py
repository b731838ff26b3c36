import pytest

from kpx.kube.manifests import read_manifests


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def write_and_read(*documents, node="n1", **options):
        path = tmp_path_factory.getbasetemp() / "in.yaml"
        path.write_bytes(
            documents[0] if isinstance(documents[0], bytes) else "---\n".join(documents).encode()
        )
        return read_manifests([str(path)], node, **options)

    return write_and_read
