"""From a seed to the plan of a small DAG."""

import random
from dataclasses import dataclass, field

#: These can start a task while some of its parents still run.
EAGER = ("one_success", "one_failed", "one_done", "always")
PATIENT = (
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
    #: A task that is put before the group as a whole.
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
    #: The tasks and groups that are put before it with `>>`.
    after: list["Task | Group"] = field(default_factory=list)
    #: The arguments of `expand`: literal lists or tasks.
    over: list["list | Task"] = field(default_factory=list)
    takes_item: bool = False
    reads: "Task | None" = None
    #: A short circuit that skips all that follows it, not only its children.
    skips_all: bool = False
    #: By map index, going round: its outcome, and what it returns.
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
        return [each for each in (*self.over, self.group and self.group.over) if isinstance(each, Task)]

    @property
    def ancestors(self):
        return {each for parent in self.parents for each in (parent, *parent.ancestors)}

    @property
    def skippers(self):
        """The branches and short circuits that have a say over it."""
        return [each for each in self.ancestors if each.skips_all or (each.kind in SKIPPERS and each in self.parents)]


def plan(seed, dialect):
    """Its tasks, parents first. A seed gives the same DAG in both dialects, but for what one of them lacks."""
    tasks = _Planner(random.Random(seed)).plan()
    for task in tasks:
        if dialect == 2 and task.rule == "all_done_min_one_success":
            task.rule = "all_done"
        # In Airflow 3 a mapped one skips nothing, which docs/compatibility.md lists.
        if dialect == 3 and task.kind in SKIPPERS and task.mapped:
            task.kind, task.skips_all, task.gives = "work", False, []
    return tasks


class _Planner:
    def __init__(self, dice):
        self.dice, self.tasks = dice, []
        # Each DAG leans to some features, so that they meet each other more often than by chance.
        self.leaning = {name: dice.choice([0, most / 2, most]) for name, most in FEATURES.items()}

    def chance(self, odds):
        return self.dice.random() < self.leaning.get(odds, odds)

    def plan(self):
        size = self.dice.randint(3, 8)
        while (room := size - len(self.tasks)) > 0:
            group = self.group() if room > 1 and self.chance("group") else None
            for _ in range(min(room, self.dice.randint(2, 4)) if group else 1):
                self.tasks.append(self.task(group))
        for task in self.tasks:
            self.script(task)
        return self.tasks

    def group(self):
        over = self.input() if self.chance(0.7) else None
        after = self.dice.choice(self.tasks) if self.tasks and self.chance(0.3) else None
        return Group(f"g{len(self.tasks)}", over, after)

    def input(self):
        sources = [each for each in self.tasks if each.kind == "work"]
        return self.dice.choice(sources) if sources and self.chance(0.65) else self.items()

    def items(self):
        return list(range(self.dice.choice([0, 1, 2, 2, 2, 3, 3])))

    def task(self, group):
        kind = self.dice.choice(SKIPPERS) if self.chance("skipper") else "empty" if self.chance(0.25) else "work"
        task = Task(f"t{len(self.tasks)}", kind, group)
        if kind != "empty" and not task.in_mapped_group and self.chance("map") and (kind == "work" or self.chance(0.3)):
            task.over = [self.input() for _ in range(2 if self.chance(0.15) else 1)]
        task.skips_all = kind == "short_circuit" and self.chance(0.5)
        self.wire(task)
        if kind not in SKIPPERS:
            self.cast(task)
        if kind == "work" and task.parents and self.chance(0.5):
            task.reads = self.dice.choice([each for each in task.parents if each.kind == "work"] or [None])
        if task.role != "teardown" and not any(each.role == "setup" for each in task.parents) and self.chance(0.6):
            task.rule = self.dice.choice([*PATIENT, *(rule for rule in EAGER if _is_safe(task, rule))])
        return task

    def wire(self, task):
        group, dice = task.group, self.dice
        fellows = [each for each in self.tasks if group and each.group is group]
        # Recent tasks are likelier, which makes for depth.
        pool = fellows if fellows and self.chance(0.8) else self.tasks[-3:] if self.chance(0.6) else self.tasks
        count = dice.choice([0, 0, 1] if task.over or (group and not fellows) else [0, 1, 1, 1, 1, 2, 2, 2, 3])
        for other in dice.sample(pool, min(count, len(pool))):
            members = [each for each in self.tasks if each.group is other.group]
            if other.group not in (None, group) and not any(each.role for each in members) and self.chance(0.4):
                task.after.append(other.group)
                task.parents += [each for each in members if not any(each in one.parents for one in members)]
            else:
                task.after.append(other)
                task.parents.append(other)
        task.parents += [each for each in task.over if isinstance(each, Task)]
        is_root = group and not any(each in fellows for each in task.parents)
        task.takes_item = task.in_mapped_group and task.kind != "empty" and bool(is_root or self.chance(0.3))
        if task.in_mapped_group and (is_root or task.takes_item):
            task.parents += task.sources
        if is_root and group.after:
            task.parents.append(group.after)
        task.parents, task.after = list(dict.fromkeys(task.parents)), list(dict.fromkeys(task.after))

    def cast(self, task):
        setups = [each for each in self.tasks if each.role == "setup"]
        if task.parents and self.chance("setup") and (setups or self.chance(0.3)):
            task.role, task.fails_run = "teardown", self.chance(0.4)
            # An edge from inside its group would change which tasks are the group's first.
            setups = [
                each for each in setups if not task.group or each.group is not task.group or each in task.ancestors
            ]
            if setups and (setup := self.dice.choice(setups)) not in task.parents and self.chance(0.85):
                task.after.append(setup)
                task.parents.append(setup)
        elif len(self.tasks) < 4 and self.chance("setup"):
            task.role = "setup"

    def script(self, task):
        dice, turns = self.dice, range(3 if task.mapped else 1)
        if task.kind == "empty":
            return
        if not any(task in each.parents for each in self.tasks):
            task.kind, task.skips_all = "work", False  # It has nothing to skip.
        odds = {**OUTCOMES, "ok": 30, "none": 0} if task.kind in SKIPPERS else OUTCOMES
        task.does = dice.choices(list(odds), list(odds.values()), k=len(turns))
        task.retries = int(bool({"flaky", "fatal"} & {*task.does}) or self.chance(0.1))
        if task.kind == "branch":
            children = [each.id for each in self.tasks if task in each.parents]
            task.gives = [[each for each in children if self.chance(0.45)] or None for _ in turns]
        elif task.kind == "short_circuit":
            task.gives = [self.chance(0.35) for _ in turns]
        elif not task.over and any(task in each.sources for each in self.tasks):
            # In a mapped group too, Airflow insists on a list.
            task.gives = [[7], [8, 9], []] if task.mapped else [self.items()]


def _is_safe(task, rule):
    """Whether an eager rule cannot start `task` before its input is there, or before a branch has had its say."""
    awaited = {*task.sources, *task.skippers, *filter(None, [task.reads])}
    if rule == "always":
        return not awaited and not task.in_mapped_group  # Airflow refuses it there.
    if not awaited:
        return True
    in_step = [each for each in task.parents if task.in_mapped_group and each.group is task.group]
    if len(task.parents) == 1:
        return bool(in_step) or not task.parents[0].mapped
    return in_step == task.parents and not awaited & {*task.parents}
