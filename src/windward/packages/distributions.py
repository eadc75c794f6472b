"""The installed distributions, and what Windward requires of them."""

from collections.abc import Iterable, Mapping
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

Installed = Mapping[str, metadata.Distribution]

#: Windward's extras that a server or a worker may depend on.
EXTRAS = ("celery", "kubernetes", "mysql", "postgres")


def installed_in(folders: list[str]) -> Installed:
    """Return the distributions in some folders by normalized name. The first of each name counts, as in an import."""
    found: dict[str, metadata.Distribution] = {}
    for distribution in metadata.distributions(path=folders):
        if distribution.read_text("METADATA") or distribution.read_text("PKG-INFO"):
            found.setdefault(canonicalize_name(distribution.name or ""), distribution)
    return found


def requirements_of(distribution: metadata.Distribution, extra: str = "") -> list[Requirement]:
    """Return what a distribution requires on this machine, with one of its extras or with none."""
    return applicable_requirements(distribution.requires or (), extra)


def applicable_requirements(lines: Iterable[str], extra: str = "") -> list[Requirement]:
    """Return those of a package's `Requires-Dist` lines that apply on this machine, without their markers."""
    found = []
    for line in lines:
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            requirement.marker = None
            found.append(requirement)
    return found


def windward_requirements(extra: str = "") -> list[Requirement]:
    """Return the libraries that Windward requires, or those that one of its extras adds."""
    windward = metadata.distribution("windward")
    always = requirements_of(windward)
    return [needed for needed in requirements_of(windward, extra) if needed not in always] if extra else always


def is_satisfied(requirement: Requirement, installed: Installed) -> bool:
    """Return whether a version that a requirement allows is installed."""
    distribution = installed.get(canonicalize_name(requirement.name))
    return distribution is not None and requirement.specifier.contains(distribution.version, prereleases=True)


def with_dependencies(requirements: Iterable[Requirement], installed: Installed) -> set[str]:
    """Return the names of some requirements, and of all that their installed versions depend on."""
    seen: set[tuple[str, str]] = set()
    pending = list(requirements)
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen and name in installed:
                pending += requirements_of(installed[name], extra)
            seen.add((name, extra))
    return {name for name, _ in seen}
