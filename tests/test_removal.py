"""One module deletes files, and only those that are recorded as megatrain's own."""

import ast
from pathlib import Path

import pytest

import megatrain
from megatrain.errors import UserError
from megatrain.removal import make_work_folder, remove_recorded, remove_work

PACKAGE = Path(megatrain.__file__).parent
DELETING = {"unlink", "rmtree", "rmdir", "removedirs"}


def deletions(file):
    """The lines that name a function which deletes, whether they call it, pass it on or import it."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Attribute) and (node.attr in DELETING or ast.unparse(node) == "os.remove"):
            yield node.lineno
        if isinstance(node, ast.ImportFrom) and node.module in ("os", "shutil"):
            yield from (node.lineno for name in node.names if name.name in {*DELETING, "remove"})


def test_no_other_module_deletes_files():
    deleting = {str(file.relative_to(PACKAGE)) for file in PACKAGE.rglob("*.py") if any(deletions(file))}
    assert deleting == {"removal.py"}


def test_only_a_folder_that_was_made_for_work_is_removed(tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (text := mine / "text.txt").write_text("words")
    work = make_work_folder(tmp_path / "work")
    (work / "link").symlink_to(mine)
    for refused in (make_work_folder, remove_work):
        with pytest.raises(UserError, match="mine"):
            refused(mine)
    for path in (text, work / "link" / "text.txt", work / ".." / "mine", work / ".."):
        with pytest.raises(UserError, match="no record"):
            remove_work(path)
    remove_work(work)
    assert list(tmp_path.iterdir()) == [mine] and text.exists()


@pytest.mark.parametrize("name", ["../outside", "folder", "folder/inside", "", ".."])
def test_a_record_that_names_anything_but_a_file_of_its_folder_deletes_nothing(tmp_path, name):
    (tmp_path / "out" / "folder").mkdir(parents=True)
    files = [tmp_path / "outside", tmp_path / "out" / "listed", tmp_path / "out" / "folder" / "inside"]
    for file in files:
        file.touch()
    with pytest.raises(UserError, match="nothing is deleted"):
        remove_recorded(tmp_path / "out", ["listed", name])
    assert all(file.exists() for file in files)
