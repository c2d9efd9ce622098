"""A diff applies with git, and `--write` gives the same bytes, however the file was saved."""

import os
import subprocess
from pathlib import Path

import pytest

from tfleak.patches import diff
from tfleak.patches.loading import SourceChanged, read_text
from tfleak.patches.program import Program

SAVED = {
    "plain": b"a = 1\nsize = 900\nb = 2\n",
    "crlf": b"a = 1\r\nsize = 900\r\nb = 2\r\n",
    "mixed endings": b"a = 1\r\nsize = 900\nb = 2\r\n",
    "no final newline": b"a = 1\nsize = 900",
    "bom": b"\xef\xbb\xbfsize = 900\n",
    "latin-1": b"# coding: latin-1\nsize = 900  # caf\xe9\n",
    "form feed": b"a = 1\n\x0c\nsize = 900  # \xe2\x80\xa8 \x1c\n",
}


def versions(directory, *files):
    """Return a program of these files, and one in which each 900 is a 9."""
    original = Program(str(directory), {str(file): read_text(str(file)) for file in files})
    edited = {path: text.replace("900", "9") for path, text in original.texts.items()}
    return original, original.with_texts(edited)


def git_apply(patch, folder):
    subprocess.run(["git", "apply"], input=patch, cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("with_git", [True, False])
def test_only_the_edited_bytes_change(tmp_path, saved, with_git):
    file = tmp_path / "job.py"
    file.write_bytes(saved)
    changes = diff.file_changes(*versions(tmp_path, file))
    if with_git:
        git_apply(diff.unified_diff(changes, str(tmp_path)), tmp_path)
    else:
        diff.write_atomically(changes)
    assert file.read_bytes() == saved.replace(b"900", b"9")
    assert os.listdir(tmp_path) == ["job.py"]


@pytest.mark.parametrize("name", ["my job.py", "données/ñ.py", 'a"b\\c.py', "a\tb\nc.py"])
def test_git_applies_it_in_a_subfolder_of_a_repository_whatever_the_files_name(tmp_path, name):
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    file = tmp_path / "work" / name
    file.parent.mkdir(parents=True)
    file.write_text("size = 900\n")
    changes = diff.file_changes(*versions(tmp_path / "work", file))
    git_apply(diff.unified_diff(changes, str(tmp_path / "work")), tmp_path / "work")
    assert file.read_text() == "size = 9\n"


def test_a_link_to_a_file_outside_the_jobs_folder_is_followed(tmp_path):
    real, link = tmp_path / "shared.py", tmp_path / "work" / "job.py"
    real.write_text("size = 900\n")
    link.parent.mkdir()
    link.symlink_to(real)
    changes = diff.file_changes(*versions(link.parent, link))
    assert diff.folder_to_apply_in(changes, str(link.parent)) == tmp_path
    git_apply(diff.unified_diff(changes, str(link.parent)), tmp_path)
    assert link.is_symlink() and link.read_text() == "size = 9\n"


@pytest.fixture
def two_files(tmp_path):
    files = [tmp_path / "a.py", tmp_path / "b.py"]
    for file in files:
        file.write_text("size = 900\n")
    return files, diff.file_changes(*versions(tmp_path, *files))


def test_writing_keeps_a_files_permissions(two_files):
    [script, _], changes = two_files
    script.chmod(0o751)
    diff.write_atomically(changes)
    assert script.stat().st_mode & 0o777 == 0o751


def test_nothing_is_written_if_one_file_has_been_edited(two_files):
    [first, second], changes = two_files
    second.write_text("size = 901\n")
    with pytest.raises(SourceChanged, match=r"b\.py"):
        diff.write_atomically(changes)
    assert (first.read_text(), second.read_text()) == ("size = 900\n", "size = 901\n")


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_the_first_file_is_restored_if_the_second_fails(two_files, monkeypatch, error):
    files, changes = two_files
    replace = Path.replace

    def fail_on_second(source, target):
        if target == files[1]:
            raise error
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_on_second)
    with pytest.raises(error):
        diff.write_atomically(changes)
    assert [file.read_text() for file in files] == ["size = 900\n"] * 2
    assert sorted(files[0].parent.iterdir()) == files
