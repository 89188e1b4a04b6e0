import os
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from onnxsmith.scratch import remove_abandoned, scratch_folder

HOLDER = """
import sys
from pathlib import Path
from onnxsmith.scratch import scratch_folder

with scratch_folder() as private, scratch_folder(Path(sys.argv[1])) as beside:
    for folder in (private, beside):
        (folder / "samples").write_text("a secret")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def samples_in(folder):
    return [Path(parent) for parent, _, names in os.walk(folder) if "samples" in names]


def test_the_next_command_removes_a_killed_process_s_folders_but_no_live_one_s(
    temporary, tmp_path, cli
):
    (output := tmp_path / "output").mkdir()
    command = [sys.executable, "-c", HOLDER, output]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        cli("cache", "list")
        remove_abandoned(output)
        assert [stat.S_IMODE(each.stat().st_mode) for each in samples_in(tmp_path)] == [0o700] * 2
        holder.kill()
    assert len(samples_in(tmp_path)) == 2
    cli("cache", "list")
    assert [*temporary.iterdir(), *output.iterdir()] == []


def test_a_process_does_not_take_its_own_folder_for_abandoned(temporary):
    with scratch_folder() as first, scratch_folder() as second:
        remove_abandoned()
        assert first.is_dir() and second.is_dir()
    assert not list(temporary.iterdir())


def test_other_folders_and_links_to_them_are_left_alone(temporary, tmp_path):
    for folder in (temporary / "onnxsmith-notes", tmp_path / "documents"):
        folder.mkdir()
        (folder / "samples").touch()
    (temporary / f"onnxsmith-scratch-{'0' * 16}").symlink_to(tmp_path / "documents")
    remove_abandoned()
    assert len(samples_in(tmp_path)) == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_a_command_after_it_has_cleaned_up(number, temporary, cli, monkeypatch):
    def execute(_):
        with scratch_folder() as folder:
            (folder / "samples").touch()
            signal.raise_signal(number)

    monkeypatch.setattr("onnxsmith.cli.engines.execute", execute)
    before = signal.signal(number, lambda *_: None)  # the tests themselves may run under nohup
    try:
        with pytest.raises(SystemExit, match=str(128 + number)):
            cli("engines")
    finally:
        signal.signal(number, before)
    assert not list(temporary.iterdir())
