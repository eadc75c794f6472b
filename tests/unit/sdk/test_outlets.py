"""Outlets are read when a task ends, and an event that is not emitted is named in its log."""

from datetime import timedelta

import pytest

from windward import DAG, Asset, AssetAlias, BaseOperator, task
from windward.operators.standard.sensors import TimeDeltaTrigger
from windward.sdk.assets import Metadata

ALIAS, REVENUE = AssetAlias("models"), Asset("s3://shop/revenue")
THROUGH_ALIAS = ("s3://shop/revenue", {"rows": 3}, ["models"])


def announce(context, result=None):
    context["outlet_events"][ALIAS].add(REVENUE, {"rows": 3})
    context["task"].outlets.append(ALIAS)


class Runs(BaseOperator):
    def __init__(self, work=None, number=0, **kwargs):
        super().__init__(**kwargs)
        self.work, self.number = work, number

    def execute(self, context):
        return self.work and self.work(context)

    def finish(self, context, event):
        pass


def events_of(run):
    assert run.state == "success"
    return [(event.uri, event.extra, list(event.aliases)) for event in run.events]


def run_one(dag_kit, **arguments):
    with DAG("d", schedule=None) as dag:
        Runs(task_id="t", **arguments)
    return dag_kit.run(dag)


@pytest.mark.parametrize("when", ["pre_execute", "work", "post_execute"])
def test_an_alias_that_is_added_while_the_task_runs_emits(dag_kit, when):
    run = run_one(dag_kit, **{when: announce})

    assert (events_of(run), run["t"].log) == ([THROUGH_ALIAS], "")


def test_outlets_that_are_replaced_while_the_task_runs_emit_in_place_of_the_declared(dag_kit):
    def replace(context):
        context["outlet_events"]["s3://shop/revenue"].extra = {"rows": 3}
        context["task"].outlets = [REVENUE]

    run = run_one(dag_kit, work=replace, outlets=[Asset("s3://shop/other")])

    assert events_of(run) == [("s3://shop/revenue", {"rows": 3}, [])]


def test_what_was_announced_before_a_deferral_is_emitted_once_after_it(dag_kit):
    def announce_and_defer(context):
        announce(context)
        context["task"].defer(trigger=TimeDeltaTrigger(timedelta(hours=1)), method_name="finish")

    assert events_of(run_one(dag_kit, work=announce_and_defer)) == [THROUGH_ALIAS]


def test_each_mapped_instance_emits_the_outlets_of_its_own_constructor_and_work(dag_kit):
    class Numbered(Runs):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.outlets = [Asset(f"s3://shop/{self.number}")]

    with DAG("d", schedule=None) as dag:
        Numbered.partial(task_id="t", work=announce).expand(number=[1, 2])

    assert sorted(uri for uri, *_ in events_of(dag_kit.run(dag))) == [
        *("s3://shop/1", "s3://shop/2", "s3://shop/revenue", "s3://shop/revenue")
    ]


def test_an_outlet_that_a_failed_try_added_is_gone_in_the_next(dag_kit):
    def fail_once(context):
        if context["ti"].try_number == 1:
            announce(context)
            context["task"].outlets.append(REVENUE)
            raise ValueError

    run = run_one(dag_kit, work=fail_once, retries=1)

    assert events_of(run) == []
    assert "Its asset events are not emitted" in run["t"].log


@pytest.mark.parametrize(
    ("outlets", "work", "warning"),
    [
        ([], lambda events: events[ALIAS].add(REVENUE), "No event for alias 'models', which is not an outlet"),
        ([], lambda events: events[REVENUE].extra.update(rows=3), "No event for asset 's3://shop/revenue'"),
        ([ALIAS], lambda events: events[ALIAS].extra.update(rows=3), "No event carries the extra of alias 'models'"),
        ([REVENUE], lambda events: events[REVENUE].add(Asset("s3://shop/more")), "Only an alias takes add()"),
        (["s3://shop/revenue"], lambda events: None, "which is text"),
    ],
)
def test_an_event_that_is_dropped_is_named_in_the_log(dag_kit, outlets, work, warning):
    run = run_one(dag_kit, work=lambda context: work(context["outlet_events"]), outlets=outlets)

    assert warning in run["t"].log


def test_an_event_from_a_callback_is_named_as_too_late(dag_kit):
    run = run_one(dag_kit, on_success_callback=announce)

    assert (events_of(run), "too late for an event" in run["t"].log) == ([], True)


def test_metadata_through_an_alias_is_no_dropped_event(dag_kit):
    with DAG("d", schedule=None) as dag:

        @task(outlets=[ALIAS])
        def t():
            yield Metadata(REVENUE, {"rows": 3}, ALIAS)

        t()
    run = dag_kit.run(dag)

    assert (events_of(run), "No event" in run["t"].log) == ([THROUGH_ALIAS], False)
