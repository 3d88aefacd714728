from tests.support.both_databases import make_client  # noqa: F401
