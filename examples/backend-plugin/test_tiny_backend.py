"""Install this package, then run `pytest` in this folder."""

from policyrunner.policies.backends.testing import BackendSuite


class TestTiny(BackendSuite):
    backend = "tiny"
