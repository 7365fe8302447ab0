import numpy as np
import pytest

from surekern.bench import fully_connected


@pytest.mark.filterwarnings("ignore")
def test_every_side_of_the_benchmark_computes_the_same_thing(monkeypatch):
    pytest.importorskip("torch")
    shape = fully_connected._Shape(5, 70, 40)
    monkeypatch.setattr(fully_connected, "_COLD_BYTES", 1 << 15)
    for name, shapes in ("_MAIN", [shape]), ("_OTHERS", []), ("_COLD", [shape._replace(cold=True)]):
        monkeypatch.setattr(fully_connected, name, shapes)
    workloads = list(fully_connected.workloads(0, 0))
    assert len({each.target for each in workloads}) == 8
    for each in workloads:
        each.verify(y := each.ours())
        for name, peer in each.peers.items():
            found = peer()
            if each.target is fully_connected.MODULE:
                each.verify(found)
            else:
                found = found.float().numpy() if hasattr(found, "numpy") else found
                error = np.abs(found - y.astype(np.float32)).max()
                assert error <= 0.05 * np.abs(y.astype(np.float32)).max(), name
