"""When each of several requests that arrive together is started."""

import asyncio
import contextlib
import time

from windward.web.core.request_queue import MAX_TURN_SECONDS, TURN_SECONDS, RequestQueue

from support import virtual_time

QUICK, STUCK = TURN_SECONDS / 5, 600


def request(takes=QUICK, method="GET", path="/", **more):
    return {"type": "http", "method": method, "path": path, "takes": takes, **more}


def start_times(*requests, scheduler_ran_at=lambda: None):
    """Send the requests at once, and return when the application got each."""
    started = [None] * len(requests)

    async def app(scope, receive, send):
        started[scope["number"]] = virtual_time.now()
        assert (await receive())["body"] == b"first"
        await asyncio.sleep(scope["takes"])
        if scope.get("fails"):
            raise ValueError
        await send({"type": "http.response.start"})
        await asyncio.sleep(scope.get("streams_for", 0))
        await send({"type": "http.response.body"})

    async def client(queue, scope):
        bodies = iter([b"first", b"second"])

        async def receive():
            await asyncio.sleep(scope.get("body_takes", 0))
            return {"body": next(bodies), "more_body": scope.get("has_more_body", False)}

        with contextlib.suppress(ValueError):
            await queue(scope, receive, lambda _: asyncio.sleep(0))

    async def main():
        queue = RequestQueue(app, scheduler_ran_at)
        await asyncio.gather(*(client(queue, scope | {"number": number}) for number, scope in enumerate(requests)))

    virtual_time.run(main())
    return started


def test_requests_run_one_at_a_time_in_order():
    assert start_times(request(), request(), request(method="POST")) == [0, QUICK, 2 * QUICK]


def test_a_request_that_fails_or_streams_ends_its_turn():
    assert start_times(request(fails=True), request(streams_for=STUCK), request()) == [0, QUICK, 2 * QUICK]


def test_requests_that_wait_for_something_delay_the_others_only_briefly():
    times = start_times(*[request(STUCK)] * 20, request(), request())

    assert times[:3] == [0, TURN_SECONDS, 3 * TURN_SECONDS]
    assert round(times[20] - times[19], 6) == MAX_TURN_SECONDS
    assert round(times[21] - times[20], 6) == QUICK


def test_a_client_that_sends_slowly_takes_no_turn():
    silent, uploading = request(method="POST", body_takes=STUCK), request(STUCK, "POST", has_more_body=True)

    assert start_times(silent, uploading, request(method="POST")) == [STUCK, 0, 0]


def test_a_health_check_does_not_wait():
    assert start_times(request(), request(path="/health"), request(path="/api/v2/monitor/health")) == [0, 0, 0]


def test_reads_leave_half_of_the_time_to_a_busy_scheduler():
    reads, writes = [request()] * 3, [request(method="POST")] * 3

    assert start_times(*reads, scheduler_ran_at=lambda: time.monotonic() + 60) == [0, 2 * QUICK, 4 * QUICK]
    assert start_times(*writes, scheduler_ran_at=lambda: time.monotonic() + 60) == [0, QUICK, 2 * QUICK]
    assert start_times(*reads, scheduler_ran_at=lambda: time.monotonic() - 1) == [0, QUICK, 2 * QUICK]
