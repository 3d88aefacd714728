import subprocess
import sys

import pytest

from demur.core.files import draft_folder, write_atomically

WRITER = """
import pathlib, sys
from demur.core.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as file:
    print("writing", flush=True)
    sys.stdin.read()
"""


def test_the_next_run_removes_the_drafts_of_killed_runs_only(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "never"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        live = set(tmp_path.rglob("*"))
        write_atomically(tmp_path / "first", "whole")
        assert live
        assert set(tmp_path.rglob("*")) == live | {tmp_path / "first"}
        writer.kill()
    with draft_folder(tmp_path) as own:
        write_atomically(tmp_path / "second", "whole")
        assert own.is_dir()
    assert {file.name for file in tmp_path.iterdir()} == {"first", "second"}


def test_a_draft_with_no_lock_goes_too_and_the_users_own_files_stay(tmp_path):
    (tmp_path / ".demur-k2_x9abc" / "model").mkdir(parents=True)
    own = {".demur-notes", "film.part", ".film.part"}
    for name in own:
        (tmp_path / name).touch()
    write_atomically(tmp_path / "new", "whole")
    assert {file.name for file in tmp_path.iterdir()} == own | {"new"}


def test_a_missing_folder_is_not_created(tmp_path):
    with pytest.raises(FileNotFoundError):
        write_atomically(tmp_path / "mistyped" / "file", "")
    assert list(tmp_path.iterdir()) == []


def test_a_start_removes_what_a_killed_retraining_left(store, make_client):
    draft = store / ".versions" / "colours" / ".demur-0123abcd"
    draft.mkdir(parents=True)
    (draft / "case.png").touch()
    make_client()
    assert not draft.exists()
