import pytest

from tests.envs.toys import SOURCES


@pytest.fixture(params=SOURCES)
def source_of(request):
    """Turns a factory of envs into each kind of source in turn. Its `kind` names that."""
    made = []

    def build(make):
        made.append(SOURCES[request.param](make))
        return made[-1]

    build.kind = request.param
    yield build
    for env in made:
        if not callable(env):
            env.close()
