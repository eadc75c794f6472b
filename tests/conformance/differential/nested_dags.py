"""Generate, from a seed, a DAG file with nested setup and teardown blocks and task groups."""

import hashlib
import random

_IMPORTS = {
    2: """
from airflow import DAG
from airflow.decorators import task
from airflow.decorators.setup_teardown import context_wrapper
from airflow.models.baseoperator import chain
from airflow.operators.empty import EmptyOperator
from airflow.utils.edgemodifier import Label
from airflow.utils.task_group import TaskGroup
""",
    3: """
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, Label, TaskGroup, chain, task
from airflow.sdk.definitions.decorators.setup_teardown import context_wrapper
""",
}

_PRELUDE = """

def act(value=None):
    pass


def operator(name):
    return EmptyOperator(task_id=name)


def decorated(name, *arguments):
    return task(act, task_id=name)(*arguments)


with DAG("nesting", schedule=None) as dag:
"""

MAX_DEPTH = 4


def file_of(seed, dialect):
    """Return the source of the seed's DAG file."""
    body = _Writer(random.Random(seed)).body(depth=0)
    return _IMPORTS[dialect].lstrip() + _PRELUDE + "".join(f"    {line}\n" for line in body)


def digest(seed, dialect):
    """Return a hash of the seed's file. A recording is valid only while it matches."""
    return hashlib.sha256(file_of(seed, dialect).encode()).hexdigest()[:6]


class _Writer:
    """Generates the statements. A name's first letter gives its kind: work, setup, teardown, group or block."""

    def __init__(self, rng):
        self.rng = rng
        self.makers = rng.choice([["operator"], ["decorated"], ["operator", "decorated"]])
        self.count = 0
        self.work, self.results, self.setups, self.groups, self.used_blocks = [], [], [], [], []

    def chance(self, odds):
        return self.rng.random() < odds

    def name(self, letter):
        self.count += 1
        return f"{letter}{self.count}"

    def body(self, depth):
        lines = []
        for _ in range(self.rng.choice([1, 1, 2, 2, 3])):
            odds = {self.task: 1 + 2 * depth, self.mapped_task: 0.15, self.explicit_setup: 0.4}
            if depth < MAX_DEPTH and self.count < 14:
                odds |= {self.block: 5, self.group: 2}
            [statement] = self.rng.choices(list(odds), list(odds.values()))
            lines += statement(depth)
        return lines

    def indented(self, depth):
        lines = ["pass"] if self.chance(0.07) else self.body(depth + 1)
        return [f"    {line}" for line in lines]

    def new(self, letter, lines):
        name = self.name(letter)
        role = {"w": "", "s": ".as_setup()", "t": ".as_teardown()"}[letter]
        lines.append(f"{name} = {self.rng.choice(self.makers)}({name!r}){role}")
        if letter == "s":
            self.setups.append(name)
        return name

    def maybe_add_edge(self, name, earlier, odds):
        if not earlier or not self.chance(odds):
            return []
        forms = ["{0} >> {1}"] * 5 + ["{1} << {0}", "[{0}] >> {1}", "chain({0}, {1})", "{0} >> Label('then') >> {1}"]
        forms += ["{1} << Label('then') << {0}"]
        return [self.rng.choice(forms).format(self.rng.choice(earlier[-3:]), name)]

    def task(self, depth):
        lines = []
        if self.results and self.chance(0.15):
            name = self.name("w")
            lines.append(f"{name} = decorated({name!r}, {self.rng.choice(self.results)})")
        else:
            name = self.new("w", lines)
        if "decorated" in lines[0]:
            self.results.append(name)
        lines += self.maybe_add_edge(name, self.work, 0.35) + self.maybe_add_edge(name, self.groups, 0.4)
        self.work.append(name)
        return lines

    def mapped_task(self, depth):
        name = self.name("w")
        lines = [f"{name} = task(act, task_id={name!r}).expand(value=[1])"]
        lines += self.maybe_add_edge(name, self.work, 0.5)
        self.work.append(name)
        return lines

    def explicit_setup(self, depth):
        """Return a setup and a teardown that are wired without `with`."""
        lines = []
        setup, work, teardown = (self.new(letter, lines) for letter in "swt")
        self.work.append(work)
        lines.append(f"{setup} >> {work} >> {teardown}")
        if self.chance(0.7):
            lines.append(f"{setup} >> {teardown}")
        return lines

    def group(self, depth):
        name, earlier = self.name("g"), [*self.work, *self.groups]
        lines = [f"with TaskGroup({name!r}) as {name}:", *self.indented(depth)]
        self.groups.append(name)
        return lines + self.maybe_add_edge(name, earlier, 0.6)

    def block(self, depth):
        lines, name, earlier = [], self.name("b"), self.work[:]
        header = self.rng.choice(self.used_blocks) if self.used_blocks and self.chance(0.04) else self.header(lines)
        lines.append(f"with {header} as {name}:")
        if earlier and self.chance(0.08):
            lines.append(f"    {name}.add_task({self.rng.choice(earlier)})")
        lines += self.indented(depth)
        self.used_blocks.append(header)
        return lines

    def header(self, lines):
        """Return what follows `with`, and add the tasks that it needs to `lines`."""
        forms = {
            "{s} >> {t}": 6,
            "{t} << {s}": 2,
            "{t}.as_teardown(setups={s})": 2,
            "{s}": 3,
            "{t}": 3,
            "[{s}, {s2}] >> {t}": 1,
            "{s} >> {s2} >> {t}": 0.5,
            "{s} >> {t} >> {t2}": 0.5,
            "{t2} << {t} << {s}": 0.3,
            "{s} >> context_wrapper([{t}, {t2}])": 1,
            "{t} << context_wrapper([{s}, {s2}])": 0.5,
            "context_wrapper([{s} >> {t}, {s2} >> {t2}])": 0.5,
            "{s} >> {t}, {s2} >> {t2}": 0.5,
            "[{s}, {s2}] >> {t}, [{s}, {s2}] >> {t2}": 0.7,
            "{s}, {t}": 0.5,
        }
        [form] = self.rng.choices(list(forms), list(forms.values()))
        shared = {"s": self.rng.choice(self.setups)} if self.setups and self.chance(0.06) else {}
        names = {
            key: shared.get(key) or self.new(key[0], lines) for key in ("s", "s2", "t", "t2") if f"{{{key}}}" in form
        }
        if not shared:
            lines += self.maybe_add_edge(next(iter(names.values())), self.work, 0.08)
        return form.format(**names)
