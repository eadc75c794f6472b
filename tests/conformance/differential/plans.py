"""Generate, from a seed, the plan of a small DAG: its tasks, their edges and what each task does."""

import random
from dataclasses import dataclass, field

#: Trigger rules that can start a task while some of its parents still run.
EAGER = ("one_success", "one_failed", "one_done", "always")
WAIT_FOR_ALL = (
    "all_success",
    "all_failed",
    "all_done",
    "all_skipped",
    "none_failed",
    "none_skipped",
    "none_failed_min_one_success",
    "all_done_min_one_success",
)
#: `flaky` fails its first try, `fatal` forbids a retry, and `none` succeeds without a result.
OUTCOMES = {"ok": 12, "fail": 3, "skip": 3, "flaky": 1, "fatal": 1, "none": 1}
FEATURES = {"map": 0.6, "group": 0.5, "skipper": 0.35, "setup": 0.45}
SKIPPERS = ("branch", "short_circuit")


@dataclass(eq=False)
class Group:
    name: str
    #: A literal list or a task, if it is mapped.
    over: "list | Task | None" = None
    #: A task that is upstream of the whole group.
    after: "Task | None" = None


@dataclass(eq=False)
class Task:
    name: str
    kind: str
    group: Group | None
    role: str = ""
    fails_run: bool = False
    rule: str = "all_success"
    retries: int = 0
    #: Every direct upstream task, however the edge comes about.
    parents: list["Task"] = field(default_factory=list)
    #: The tasks and groups that are set upstream of it with `>>`.
    after: list["Task | Group"] = field(default_factory=list)
    #: The arguments of `expand`: literal lists or tasks.
    over: list["list | Task"] = field(default_factory=list)
    takes_item: bool = False
    reads: "Task | None" = None
    #: A short circuit that skips all that follows it, not only its children.
    skips_all: bool = False
    #: Its outcome and its return value, by map index modulo the length of the list.
    does: list[str] = field(default_factory=list)
    gives: list = field(default_factory=list)

    @property
    def id(self):
        return f"{self.group.name}.{self.name}" if self.group else self.name

    @property
    def in_mapped_group(self):
        return bool(self.group) and self.group.over is not None

    @property
    def mapped(self):
        return bool(self.over) or self.in_mapped_group

    @property
    def sources(self):
        """The tasks whose results decide how many instances it has."""
        return [other for other in (*self.over, self.group and self.group.over) if isinstance(other, Task)]

    @property
    def ancestors(self):
        return {task for parent in self.parents for task in (parent, *parent.ancestors)}

    @property
    def skippers(self):
        """The branches and short circuits that can skip it."""
        return [
            other for other in self.ancestors if other.skips_all or (other.kind in SKIPPERS and other in self.parents)
        ]


def plan(seed, dialect):
    """Return the DAG's tasks, parents first. Both dialects get the same DAG, except for features that one lacks."""
    tasks = _Planner(random.Random(seed)).plan()
    for task in tasks:
        if dialect == 2 and task.rule == "all_done_min_one_success":
            task.rule = "all_done"
        # In Airflow 3 a mapped one skips nothing, which docs/compatibility.md lists.
        if dialect == 3 and task.kind in SKIPPERS and task.mapped:
            task.kind, task.skips_all, task.gives = "work", False, []
    return tasks


class _Planner:
    def __init__(self, rng):
        self.rng, self.tasks = rng, []
        # Each DAG favours a few features, so that these are often combined.
        self.feature_odds = {name: rng.choice([0, most / 2, most]) for name, most in FEATURES.items()}

    def chance(self, odds):
        return self.rng.random() < self.feature_odds.get(odds, odds)

    def plan(self):
        size = self.rng.randint(3, 8)
        while (room := size - len(self.tasks)) > 0:
            group = self.group() if room > 1 and self.chance("group") else None
            for _ in range(min(room, self.rng.randint(2, 4)) if group else 1):
                self.tasks.append(self.task(group))
        for task in self.tasks:
            self.choose_outcomes(task)
        return self.tasks

    def group(self):
        over = self.input() if self.chance(0.7) else None
        after = self.rng.choice(self.tasks) if self.tasks and self.chance(0.3) else None
        return Group(f"g{len(self.tasks)}", over, after)

    def input(self):
        sources = [other for other in self.tasks if other.kind == "work"]
        return self.rng.choice(sources) if sources and self.chance(0.65) else self.items()

    def items(self):
        return list(range(self.rng.choice([0, 1, 2, 2, 2, 3, 3])))

    def task(self, group):
        kind = self.rng.choice(SKIPPERS) if self.chance("skipper") else "empty" if self.chance(0.25) else "work"
        task = Task(f"t{len(self.tasks)}", kind, group)
        if kind != "empty" and not task.in_mapped_group and self.chance("map") and (kind == "work" or self.chance(0.3)):
            task.over = [self.input() for _ in range(2 if self.chance(0.15) else 1)]
        task.skips_all = kind == "short_circuit" and self.chance(0.5)
        self.choose_parents(task)
        if kind not in SKIPPERS:
            self.choose_role(task)
        if kind == "work" and task.parents and self.chance(0.5):
            task.reads = self.rng.choice([other for other in task.parents if other.kind == "work"] or [None])
        if task.role != "teardown" and not any(other.role == "setup" for other in task.parents) and self.chance(0.6):
            task.rule = self.rng.choice([*WAIT_FOR_ALL, *(rule for rule in EAGER if _is_safe(task, rule))])
        return task

    def choose_parents(self, task):
        group, rng = task.group, self.rng
        siblings = [other for other in self.tasks if group and other.group is group]
        # Recent tasks are likelier, which makes for depth.
        pool = siblings if siblings and self.chance(0.8) else self.tasks[-3:] if self.chance(0.6) else self.tasks
        count = rng.choice([0, 0, 1] if task.over or (group and not siblings) else [0, 1, 1, 1, 1, 2, 2, 2, 3])
        for parent in rng.sample(pool, min(count, len(pool))):
            members = [other for other in self.tasks if other.group is parent.group]
            if parent.group not in (None, group) and not any(other.role for other in members) and self.chance(0.4):
                task.after.append(parent.group)
                task.parents += [other for other in members if not any(other in member.parents for member in members)]
            else:
                task.after.append(parent)
                task.parents.append(parent)
        task.parents += [other for other in task.over if isinstance(other, Task)]
        is_root = group and not any(other in siblings for other in task.parents)
        task.takes_item = task.in_mapped_group and task.kind != "empty" and bool(is_root or self.chance(0.3))
        if task.in_mapped_group and (is_root or task.takes_item):
            task.parents += task.sources
        if is_root and group.after:
            task.parents.append(group.after)
        task.parents, task.after = list(dict.fromkeys(task.parents)), list(dict.fromkeys(task.after))

    def choose_role(self, task):
        setups = [other for other in self.tasks if other.role == "setup"]
        if task.parents and self.chance("setup") and (setups or self.chance(0.3)):
            task.role, task.fails_run = "teardown", self.chance(0.4)
            # An edge from inside its group would change which tasks are the group's first.
            setups = [
                other for other in setups if not task.group or other.group is not task.group or other in task.ancestors
            ]
            if setups and (setup := self.rng.choice(setups)) not in task.parents and self.chance(0.85):
                task.after.append(setup)
                task.parents.append(setup)
        elif len(self.tasks) < 4 and self.chance("setup"):
            task.role = "setup"

    def choose_outcomes(self, task):
        rng, indexes = self.rng, range(3 if task.mapped else 1)
        if task.kind == "empty":
            return
        if not any(task in other.parents for other in self.tasks):
            task.kind, task.skips_all = "work", False  # It has nothing to skip.
        odds = {**OUTCOMES, "ok": 30, "none": 0} if task.kind in SKIPPERS else OUTCOMES
        task.does = rng.choices(list(odds), list(odds.values()), k=len(indexes))
        task.retries = int(bool({"flaky", "fatal"} & {*task.does}) or self.chance(0.1))
        if task.kind == "branch":
            children = [other.id for other in self.tasks if task in other.parents]
            task.gives = [[other for other in children if self.chance(0.45)] or None for _ in indexes]
        elif task.kind == "short_circuit":
            task.gives = [self.chance(0.35) for _ in indexes]
        elif not task.over and any(task in other.sources for other in self.tasks):
            # In a mapped group too, Airflow insists on a list.
            task.gives = [[7], [8, 9], []] if task.mapped else [self.items()]


def _is_safe(task, rule):
    """Return whether an eager rule cannot start `task` before its inputs exist, or before a branch has chosen."""
    awaited = {*task.sources, *task.skippers, *filter(None, [task.reads])}
    if rule == "always":
        return not awaited and not task.in_mapped_group  # Airflow refuses it there.
    if not awaited:
        return True
    same_group = [other for other in task.parents if task.in_mapped_group and other.group is task.group]
    if len(task.parents) == 1:
        return bool(same_group) or not task.parents[0].mapped
    return same_group == task.parents and not awaited & {*task.parents}
