import re

import pytest

from windward.auth import PER_USER, WINDOW_SECONDS, LoginThrottle, TooManyAttemptsError
from windward.model.errors import WindwardError
from windward.settings import load_settings

from support.databases import sqlite_only
from support.web_client import PASSWORD, WebClient, create_user

#: The tests play an ingress on loopback, behind a load balancer. Its address is only ever text in a header.
SETTINGS = {"WINDWARD__API__TRUSTED_PROXIES": "127.0.0.1, 192.0.2.0/24"}


def log_in(windward, username, password=PASSWORD, status=201):
    answer = WebClient(windward).post("/auth/token", {"username": username, "password": password}, status=status)
    return WebClient(windward, answer["access_token"]) if status == 201 else answer["detail"]


def test_the_first_start_shows_how_to_log_in(windward):
    password = re.search(r"as admin, with the password (\S+)", windward.output)[1]

    assert log_in(windward, "admin", password).get("eventLogs")["total_entries"] > 0


def test_a_user_is_made_changed_and_deleted_from_the_command_line(windward):
    windward.run("users", "create", "--username", "김", "--password", "비밀번호", "--role", "Viewer")
    kim = log_in(windward, "김", "비밀번호")
    kim.get("variables", status=403)

    windward.run("users", "add-role", "-u", "김", "-r", "Op")
    kim.get("variables")
    assert "Did you mean 'Admin'" in windward.error_of("users", "add-role", "-u", "김", "-r", "admin")

    windward.run("users", "delete", "-u", "김")
    kim.get("dags", status=401)
    assert [row["event"] for row in windward.rows("audit", "--actor", "command line")][:2] == [
        "delete_user",
        "set_roles",
    ]


def test_a_revoked_token_and_a_reset_password_stop_working_at_once(windward):
    other = WebClient(windward, create_user(windward, "ana", "Viewer"))
    script = WebClient(windward, windward.run("tokens", "create", "-u", "ana", "--name", "deploys").stdout.strip())
    script.get("dags")

    [listed] = [row for row in windward.rows("tokens", "list", "-u", "ana") if row["name"] == "deploys"]
    windward.run("tokens", "revoke", listed["id"])
    script.get("dags", status=401)
    other.get("dags")

    windward.run("users", "reset-password", "-u", "ana", "-p", "another")
    other.get("dags", status=401)
    log_in(windward, "ana", status=401)


@sqlite_only
def test_no_password_or_token_is_stored(windward):
    create_user(windward, "bo", "Viewer")
    token = log_in(windward, "bo").token
    log_in(windward, "typed-my-password-here", status=401)

    stored = b"".join(path.read_bytes() for path in windward.home.glob("windward.db*"))

    assert b"$argon2id$" in stored
    assert [each for each in (PASSWORD, token, "typed-my-password-here") if each.encode() in stored] == []


def test_repeated_guessing_blocks_even_the_right_password(windward):
    create_user(windward, "cy", "Viewer")

    assert {log_in(windward, name, "guess", 401) for name in ["cy"] * 5 + ["nobody"]} == {
        "The username or the password is wrong."
    }
    assert "Try again in" in log_in(windward, "cy", status=429)

    windward.run("users", "reset-password", "-u", "cy", "-p", "another")
    log_in(windward, "cy", "another").get("dags")


def test_clients_behind_trusted_proxies_do_not_lock_each_other_out(windward):
    def status(forwarded_for, password):
        headers = {"X-Forwarded-For": f"{forwarded_for}, 192.0.2.7"}
        body = {"username": "di", "password": password}
        return WebClient(windward).send("POST", "/auth/token", body, headers=headers).status_code

    create_user(windward, "di", "Viewer")

    assert [status("203.0.113.1", "guess") for _ in range(6)] == [401] * 5 + [429]
    assert status("203.0.113.2, 203.0.113.1", PASSWORD) == 429  # A client can write what comes before its address.
    assert status("203.0.113.2", PASSWORD) == 201


@pytest.mark.parametrize("given", ["ingress.local", "*", "10.0.0.1/8", "10.0.0.1 10.0.0.2"])
def test_a_trusted_proxy_that_is_no_address_is_rejected(empty_home, given):
    with pytest.raises(WindwardError, match=r"\[api\] trusted_proxies: .* Give addresses or networks"):
        load_settings(environ={"WINDWARD_HOME": str(empty_home), "WINDWARD__API__TRUSTED_PROXIES": given})


def test_one_address_cannot_lock_a_user_out_and_many_cannot_guess_without_end():
    throttle = LoginThrottle()
    for number in range(PER_USER):
        throttle.attempt("ana", f"address {number // 5}", now=number)

    with pytest.raises(TooManyAttemptsError):
        throttle.attempt("ana", "a new address", now=PER_USER)
    throttle.attempt("ana", "address 0", now=WINDOW_SECONDS + 1)
