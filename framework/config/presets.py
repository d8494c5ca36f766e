"""Find the recipes and launcher configs that ship with the project, by name."""

from pathlib import Path

from framework.system.errors import UserError, suggest

_PACKAGE = Path(__file__).parents[1]
# In a wheel the preset folders are inside the package. In a checkout they are beside it.
ROOT = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent


def find_preset(name: str | Path, folder: str, suffix: str) -> Path:
    """The file `name` if it exists, or else the preset of that name in `folder`."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    presets = {file.stem: file for file in (ROOT / folder).glob(f"*{suffix}")}
    if str(name) in presets or (path.stem in presets and path == Path(folder, path.stem + suffix)):
        return presets[path.name.removesuffix(suffix)]
    if (path / "config.yaml").is_file():
        raise UserError(f"'{name}' is a folder. Did you mean {path / 'config.yaml'}?")
    raise UserError(f"'{name}' is neither a file nor one of the {folder}. {suggest(path.stem, presets)}")
