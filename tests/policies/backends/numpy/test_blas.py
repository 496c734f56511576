import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from policyrunner.policies.backends.numpy import products
from policyrunner.policies.backends.numpy.blas import run_on_threads
from tests.policies.backends.numpy.plans import planned
from tests.support.models import mlp, normal


def blas_threads():
    counts = [info["num_threads"] for info in threadpool_info() if "numpy" in info["filepath"]]
    return counts[0] if counts else pytest.skip("numpy does not bring a BLAS whose threads can be set")


def test_a_large_product_runs_on_the_threads_asked_for_and_the_hosts_setting_comes_back(monkeypatch):
    seen = []
    monkeypatch.setattr(products.Weights, "fastest", lambda *_: lambda: seen.append(blas_threads()))
    with threadpool_limits(3):
        for threads in (1, 2):
            planned(mlp(256, 256, batch="batch"), threads=threads).run([normal(64, 256)])
        assert (seen, blas_threads()) == ([1, 2], 3)


def test_the_setting_holds_until_the_last_run_ends_and_comes_back_after_an_error():
    def outer():
        run_on_threads(1, lambda: None)
        raise KeyError(blas_threads())

    with threadpool_limits(3):
        with pytest.raises(KeyError, match="1"):
            run_on_threads(1, outer)
        assert blas_threads() == 3
