"""The recipes that come with the package."""

from pathlib import Path

from proxy.config.mistakes import Invalid, suggest

_PACKAGE = Path(__file__).parents[1]
# The wheel has a copy of their home in the checkout.
_FOLDERS = _PACKAGE / "recipes", _PACKAGE.parent / "config" / "recipes"


def shipped() -> dict[str, Path]:
    folder = next(filter(Path.is_dir, _FOLDERS))
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def find(name: str) -> Path:
    """Raises `Invalid`."""
    recipes = shipped()
    if (file := recipes.get(name.strip().lower())) is None:
        raise Invalid(f"is not a recipe; {suggest(name, recipes)}")
    return file


def is_path(text: str) -> bool:
    return "/" in text or "." in text
