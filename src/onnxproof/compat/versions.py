"""Minimum versions, read from package metadata so that nothing is imported."""

from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version

from onnxproof.core.errors import MinimumVersionError


def is_at_least(package: str, minimum: Version | str) -> bool:
    """A development build counts as the release that it leads to."""
    installed = _installed(package)
    return installed is not None and Version(Version(installed).base_version) >= Version(str(minimum))


def require_version(package: str, minimum: Version | str, needed_by: str) -> None:
    if not is_at_least(package, minimum):
        raise MinimumVersionError(
            f"{needed_by} needs {package} {minimum} or newer, and {_installed(package) or 'none'} is installed. "
            f"Upgrade it with: pip install '{package}>={minimum}'"
        )


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
