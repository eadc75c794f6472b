"""Rows that are written in a batch, on each database."""

import pytest
import sqlalchemy as sa

from windward.store.db import schema
from windward.store.db.batches import WriteBatch
from windward.store.db.records import TABLES

from support.sample_rows import UNUSUAL_TEXT, add, sample

WRITTEN = [table for table in schema.metadata.sorted_tables if table in {*TABLES.values(), schema.xcom}]


def sample_row(table, **given):
    return {column.name: None if column.nullable else sample(column) for column in table.c} | given


def read_all(tx, tables):
    return {table.name: tx.execute(sa.select(table).order_by(*table.primary_key)).all() for table in tables}


def add_run(tx):
    add(tx, schema.dag)
    add(tx, schema.run)


def test_a_batch_stores_what_single_statements_store(store):
    with store.write() as tx:
        for table in WRITTEN:
            tx.execute(table.insert(), sample_row(table))
        expected, batch = read_all(tx, WRITTEN), WriteBatch()
        assert all(expected.values())

        for table in WRITTEN:
            batch.delete(table, sample_row(table))
        batch.write(tx)
        assert not any(read_all(tx, WRITTEN).values())

        for table in reversed(WRITTEN):  # The batch finds the order that the foreign keys need.
            batch.insert(table, sample_row(table))
        batch.write(tx)
        assert read_all(tx, WRITTEN) == expected

        for table in WRITTEN:
            batch.update(table, sample_row(table))
        batch.write(tx)
        assert read_all(tx, WRITTEN) == expected


def test_an_update_sets_only_its_own_row_and_columns_and_the_last_one_wins(store):
    with store.write() as tx:
        for name in ("a", "A", "a "):
            add(tx, schema.pool, name=name)
        batch = WriteBatch()
        for name, slots in (("a", 2), ("missing", 3), ("a", 2**40)):
            batch.update(schema.pool, {"name": name, "slots": slots})
        batch.write(tx)

        assert {row.name: row.slots for row in tx.execute(sa.select(schema.pool))} == {"a": 2**40, "A": 1, "a ": 1}
        assert set(tx.scalars(sa.select(schema.pool.c.description))) == {UNUSUAL_TEXT}


def test_a_row_may_take_the_unique_key_of_one_that_the_batch_deletes(store):
    with store.write() as tx:
        add_run(tx)
        add(tx, schema.launch, id="old")
        batch = WriteBatch()
        batch.insert(schema.launch, sample_row(schema.launch, id="new"))
        batch.delete(schema.launch, {"id": "old"})
        batch.write(tx)

        assert list(tx.scalars(sa.select(schema.launch.c.id))) == ["new"]


def test_two_inserts_of_one_key_are_an_error(store):
    batch = WriteBatch()
    for slots in (1, 2):
        batch.insert(schema.pool, sample_row(schema.pool, slots=slots))

    with pytest.raises(sa.exc.IntegrityError), store.write() as tx:
        batch.write(tx)


def test_a_replaced_xcom_gives_up_its_file(store):
    with store.write() as tx:
        add_run(tx)
        add(tx, schema.xcom)
        add(tx, schema.blob, **{column.name: sample(column) for column in schema.xcom.primary_key})
        batch = WriteBatch()
        for value in (b"first", b"second"):
            batch.replace(schema.xcom, sample_row(schema.xcom, value=value))
        batch.write(tx)

        assert list(tx.scalars(sa.select(schema.xcom.c.value))) == [b"second"]
        assert list(tx.scalars(sa.select(schema.blob.c.run))) == [None]
