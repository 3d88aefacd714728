import mimetypes
import runpy

from demur.http import rendering

EXPECTED = {
    ".css": "text/css",
    ".html": "text/html",
    ".jpg": "image/jpeg",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def test_files_keep_their_types_on_a_system_that_calls_them_plain_text(store, client):
    for suffix in EXPECTED:
        mimetypes.add_type("text/plain", suffix)
    runpy.run_path(rendering.__file__)  # As at start-up.

    (store / "colours/report.html").write_text("<p>A report</p>")
    suffixes = {
        f"{address}/{path.relative_to(folder).as_posix()}": path.suffix
        for address, folder in rendering.STATIC_FOLDERS.items()
        for path in folder.rglob("*")
        if path.is_file()
    }
    suffixes |= {
        "/static/swagger/swagger-ui-bundle.js": ".js",
        "/v1/models/colours/report": ".html",
    }
    for address, suffix in suffixes.items():
        assert client.get(address).headers["content-type"].split(";")[0] == EXPECTED[suffix]
