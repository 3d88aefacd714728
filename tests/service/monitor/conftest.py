from tests.support.both_databases import make_client  # noqa: F401
from tests.support.guarded import serve  # noqa: F401
