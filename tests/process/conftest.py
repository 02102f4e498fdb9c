from contextlib import ExitStack, closing

import pytest

from tests.process.project import Project
from tests.process.rig import Rig
from tests.support.proxy import Proxy
from tests.support.servers import Postgres, Redis


@pytest.fixture
def rig(request, clean_environment):
    """Its parameter is KIND-STORE, with -private for a server that the test may break."""
    kind, store, *private = request.param.split("-")
    with ExitStack() as stack:
        if private:
            server = stack.enter_context(Redis() if store == "redis" else Postgres(settings={"fsync": "off"}))
            dsn = server.dsn
        else:
            shared = {"redis": "redis_server", "postgres": "postgres"}.get(store)
            server, dsn = shared and request.getfixturevalue(shared), request.getfixturevalue(f"{store}_dsn")
        rig = Rig(kind, store, dsn, server)
        stack.callback(rig.close)
        yield rig


@pytest.fixture
def proxy(rig):
    with Proxy(rig.server.port) as proxy:
        yield proxy


@pytest.fixture
def project(sqlite_dsn, clean_environment):
    with closing(Project(sqlite_dsn)) as project:
        yield project
