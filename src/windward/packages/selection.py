"""Turn requirements that were written for Airflow into those to install beside Windward."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from windward.model.errors import suggestion
from windward.packages import airflow_extras, distributions
from windward.packages.airflow_extras import PROVIDER_PREFIX
from windward.packages.distributions import Installed
from windward.packages.missing_bounds import broken_bounds
from windward.packages.placeholders import REPLACED
from windward.packages.requirements import COMMAND_LINE, Entry, Requirements

#: The provider of the login to Airflow's web server, and its framework. Their releases for Airflow 2 need SQLAlchemy 1.
WEB_SERVER_PACKAGES = (f"{PROVIDER_PREFIX}fab", "flask-appbuilder")
#: Libraries that only Airflow's servers use, and which `pip freeze` of an Airflow environment lists too.
SERVER_LIBRARIES = ("cadwyn", "connexion", "flask-sqlalchemy", "marshmallow-sqlalchemy", "sqlalchemy-jsonfield")
#: Airflow 2 and 3 require these and people rarely do, so a file with all of them lists a whole Airflow environment.
_SIGNS_OF_AIRFLOW = {"lockfile", "python-daemon", "setproctitle"}
#: FastAPI does not need this library, but fails if an older one is installed, as it is with Airflow 2.7.
_EMAIL_VALIDATOR = Entry.of("email-validator>=2", "Windward")


class PackageSelection:
    """The requirements and constraints to give to an installer, and what was left out of them."""

    def __init__(self, given: Requirements, installed: Installed, markers: Mapping[str, str]) -> None:
        self.options = given.options
        self.wanted: list[Entry] = []
        self.constraints: list[Entry] = []
        #: What Airflow would have brought. It is left out if the index does not have it.
        self.implied = [Entry.of(name, "Airflow") for name in airflow_extras.IMPLIED_LIBRARIES.split()]
        #: Windward's own requirements, with those of its extras that are installed.
        self.windward = [Entry.of(needed, "Windward") for needed in distributions.windward_requirements()]
        #: A sentence for each thing that was left out.
        self.notes: list[str] = []
        #: The pins that were dropped, or turned into lower bounds.
        self.unpinned: list[Entry] = []
        self._bounds: list[Entry] = []
        self._applied_extras: set[str] = set()

        for extra in distributions.EXTRAS:
            if all(distributions.is_satisfied(one, installed) for one in distributions.windward_requirements(extra)):
                self._add_windward_extra(extra)
        if _EMAIL_VALIDATOR.name in {*installed, *(entry.name for entry in given.wanted)}:
            self.windward.append(_EMAIL_VALIDATOR)
        own = [entry.requirement for entry in self.windward if entry.requirement]
        self._windward_libraries = distributions.with_dependencies(own, installed)

        wanted, constraints = _applicable(given.wanted, markers), _applicable(given.constraints, markers)
        #: The files that pin a whole Airflow environment. Windward's own requirements override their pins.
        self.airflow_pin_files = _airflow_environment_files(wanted) | _airflow_environment_files(constraints)
        self.airflow_pin_files |= {entry.source for entry in constraints if entry.name == "apache-airflow"}
        for entry in wanted:
            self._add_wanted(entry)
        for entry in constraints:
            self._add_constraint(entry)

    @property
    def requirements(self) -> list[Entry]:
        """Everything that is to be installed."""
        return [*self.wanted, *self.implied, *self.windward]

    def entries_for(self, names: Collection[str]) -> list[Entry]:
        """Return the requirements and constraints of some packages, apart from the implied ones."""
        return [entry for entry in (*self.wanted, *self.constraints, *self.windward) if entry.name in names]

    def add_airflow_extras(self, entry: Entry) -> bool:
        """Add what the extras in a requirement on Airflow stand for. Return whether that added anything."""
        assert entry.requirement
        before = len(self.wanted)
        extras = {str(canonicalize_name(extra)) for extra in entry.requirement.extras} - self._applied_extras
        self._applied_extras |= extras
        for extra in sorted(extras):
            skipped = f"Skipped Airflow's extra {extra!r} ({entry.place})"
            if extra in airflow_extras.EXTRAS:
                self.wanted += [Entry.of(text, entry.source, entry.line) for text in airflow_extras.EXTRAS[extra]]
            elif extra in airflow_extras.SERVER_EXTRAS:
                self.notes.append(f"{skipped}: only Airflow's own servers use it.")
            else:
                fix = suggestion(extra, airflow_extras.EXTRAS, "List the providers and libraries that your DAGs use.")
                self.notes.append(f"{skipped}: Windward does not know it. {fix}")
        return len(self.wanted) > before

    def add_missing_bounds(self, installed: Installed) -> bool:
        """Constrain libraries that are too new for a package, unless the user has. Return whether there were any."""
        chosen = {entry.name for entry in (*self.wanted, *self.constraints, *self._bounds) if entry.specifier}
        bounds = [entry for entry in broken_bounds(installed) if entry.name not in chosen]
        self._bounds += bounds
        self.constraints += bounds
        return bool(bounds)

    def relax(self, names: Collection[str]) -> bool:
        """Loosen the requirements after a conflict between some packages, and return whether anything changed.

        Each call tries one of these, in order: the added upper bounds, Airflow's pins, and the implied libraries.
        """
        involved = self.entries_for(names)
        if bounds := [entry for entry in involved if entry in self._bounds]:
            self.constraints = [entry for entry in self.constraints if entry not in bounds]
            for entry in bounds:
                self.notes.append(f"{entry.source} needs {entry.text}, which another package rules out.")
            return True
        if len({entry.name for entry in involved}) > 1 and not self._windward_libraries.isdisjoint(names):
            pins = self._airflow_pins(names)
            # A provider's version matters most to DAG files, so it is kept for as long as possible.
            library_pins = [entry for entry in pins if not entry.name.startswith(PROVIDER_PREFIX)]
            if pins:
                self._unpin(library_pins or pins)
                return True
        if any(entry.name in names for entry in self.implied):
            self.notes.append(
                "The libraries that Airflow would bring could not be resolved, so some packages may fail to import: "
                f"{', '.join(entry.name for entry in self.implied)}."
            )
            self.implied = []
            return True
        return False

    def relax_known_conflicts(self, requires: Mapping[str, Iterable[Requirement]]) -> None:
        """Loosen Airflow's pins of the packages that contradict Windward, given what each pinned version requires."""
        for name, requirements in requires.items():
            if any(self._contradicts_windward(Entry.of(requirement, name)) for requirement in requirements):
                self._unpin(self._airflow_pins({name}))

    def unused_pins(self, installed: Installed) -> list[str]:
        """Return sentences about the pins that were loosened, and that the installed versions do not match."""
        own, others = defaultdict(set), defaultdict(set)
        for entry in self.unpinned:
            found = installed.get(entry.name)
            if not found or entry.specifier.contains(found.version, prereleases=True):
                continue
            if entry.name in self._windward_libraries and entry.source in self.airflow_pin_files:
                own[entry.source].add(entry.name)
            else:
                others[entry.source].add(f"{entry.name} {found.version}")
        notes = [
            f"Ignored the versions in {source} of Windward's own libraries ({len(own[source])})." for source in own
        ]
        for source, versions in others.items():
            notes.append(
                f"To suit Windward, these differ from the versions in {source}: {', '.join(sorted(versions))}."
            )
        return notes

    def _airflow_pins(self, names: Collection[str]) -> list[Entry]:
        listed = [entry for entry in self.entries_for(names) if entry.source in self.airflow_pin_files]
        return [entry for entry in listed if _has_upper_bound(entry)]

    def _unpin(self, pins: list[Entry]) -> None:
        self.unpinned += pins
        self.constraints = [_as_lower_bound(entry) if entry in pins else entry for entry in self.constraints]
        self.wanted = [_as_lower_bound(entry) if entry in pins else entry for entry in self.wanted]

    def _add_wanted(self, entry: Entry) -> None:
        is_from_pin_file = entry.source in self.airflow_pin_files
        if not entry.requirement:
            self.wanted.append(entry)
        elif entry.name == "windward":  # An index may have another project under this name.
            for extra in entry.requirement.extras.intersection(distributions.EXTRAS):
                self._add_windward_extra(extra)
        elif entry.name in REPLACED:
            self.notes.append(f"Skipped {entry}: Windward replaces it.")
            if entry.name == "apache-airflow":
                is_airflow_2 = not _ranges_overlap(entry.specifier, SpecifierSet(">=3"))
                brought = airflow_extras.WITH_AIRFLOW_2 if is_airflow_2 else airflow_extras.WITH_AIRFLOW
                self.implied += [Entry.of(name, "Airflow") for name in brought.split()]
            if not entry.name.startswith(PROVIDER_PREFIX):
                self.add_airflow_extras(entry)
        elif entry.name in WEB_SERVER_PACKAGES and entry.source != COMMAND_LINE:
            self.notes.append(f"Skipped {entry}: only Airflow's own web server uses it.")
        elif is_from_pin_file and entry.name in SERVER_LIBRARIES:
            self.notes.append(f"Skipped {entry}: only Airflow's own servers use it.")
        elif is_from_pin_file and entry.name in self._windward_libraries:
            self.unpinned.append(entry)
            self.wanted.append(_with_specifier(entry, ""))
        else:
            self.wanted.append(entry)

    def _add_constraint(self, entry: Entry) -> None:
        if entry.name in REPLACED or entry.name == "windward":
            return
        is_ours = entry.source in self.airflow_pin_files and entry.name in self._windward_libraries
        if is_ours or self._contradicts_windward(entry):
            self.unpinned.append(entry)
        else:
            self.constraints.append(entry)

    def _add_windward_extra(self, extra: str) -> None:
        source = f"Windward's {extra} extra"
        self.windward += [Entry.of(needed, source) for needed in distributions.windward_requirements(extra)]

    def _contradicts_windward(self, entry: Entry) -> bool:
        bounds = [own.specifier for own in self.windward if own.name == entry.name and own.specifier]
        return not all(_ranges_overlap(bound, entry.specifier) for bound in bounds)


def _applicable(entries: Iterable[Entry], markers: Mapping[str, str]) -> list[Entry]:
    """Return the entries whose markers hold in the target environment."""
    kept = []
    for entry in entries:
        marker = entry.requirement and entry.requirement.marker
        if not marker or marker.evaluate(dict(markers)):
            kept.append(entry)
    return kept


def _airflow_environment_files(entries: Iterable[Entry]) -> set[str]:
    """Return the files that list all of an Airflow environment, as its constraints and `pip freeze` do."""
    names = defaultdict(set)
    for entry in entries:
        names[entry.source].add(entry.name)
    return {source for source, listed in names.items() if listed >= _SIGNS_OF_AIRFLOW}


def _has_upper_bound(entry: Entry) -> bool:
    return any(not clause.operator.startswith(">") for clause in entry.specifier)


def _as_lower_bound(entry: Entry) -> Entry:
    """Return a pin as a lower bound, so that an installer does not search all older versions too."""
    versions = [clause.version for clause in entry.specifier if clause.operator in ("==", "~=", ">=")]
    return _with_specifier(entry, ",".join(f">={version.removesuffix('.*').partition('+')[0]}" for version in versions))


def _with_specifier(entry: Entry, specifier: str) -> Entry:
    requirement = Requirement(entry.text)
    requirement.specifier = SpecifierSet(specifier)
    return replace(entry, text=str(requirement), requirement=requirement, hashes=())


def _ranges_overlap(one: SpecifierSet, other: SpecifierSet) -> bool:
    """Return whether some version is in both ranges. It is enough to try the versions at and just above each bound."""
    both = one & other
    bounds = [clause.version.removesuffix(".*") for clause in both]
    above = [f"{bound}.0.0.1" for bound in bounds if bound.replace(".", "").isdigit()]
    return any(both.contains(version, prereleases=True) for version in (*bounds, *above))
