"""Notes and descriptions that hold a secret."""

import pytest
import sqlalchemy as sa

from windward.model.records import SecretText, stored_secrets
from windward.store import variables_and_connections
from windward.store.db import maintenance, schema

TEXT = "암호 is hunter2\0\r\nand *** is a mask"


def store_description(store, description):
    with store.write() as tx:
        variables_and_connections.set_variable(tx, "key", "value", description)
        return tx.scalar(sa.select(sa.type_coerce(schema.variable.c.description, sa.Text)))


def read_description(store):
    with store.read() as tx:
        return variables_and_connections.variable_description(tx, "key")


def sealed():
    text = SecretText(TEXT)
    text.secrets = ["hunter2"]
    return text


def test_text_with_a_secret_is_encrypted_and_survives_a_key_rotation(store):
    assert "hunter2" not in store_description(store, sealed())

    store.cipher.add_key()
    with store.write() as tx:
        for column, rows in maintenance.encrypted_values():
            for key in maintenance.next_keys(tx, rows):
                maintenance.reencrypt(tx, (column, key))
    store.cipher.retire_old_keys()

    assert (read_description(store), stored_secrets(read_description(store))) == (TEXT, ["hunter2"])


@pytest.mark.parametrize("text", ["", "a\0b", "sealed: by the notary"])
def test_plain_text_reads_back_as_it_was_written(store, text):
    store_description(store, text)

    assert (read_description(store), type(read_description(store))) == (text, str)


def test_a_ciphertext_that_is_given_as_text_is_not_decrypted(store):
    ciphertext = store_description(store, sealed())

    store_description(store, ciphertext)

    assert read_description(store) == ciphertext


def test_text_under_a_lost_key_says_so_and_is_kept(store):
    ciphertext = store_description(store, sealed())
    store.cipher.add_key()
    store.cipher.retire_old_keys()

    lost = read_description(store)

    assert "key that is gone" in lost
    assert store_description(store, lost) == ciphertext
