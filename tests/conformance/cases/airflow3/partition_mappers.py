"""What each mapper and window gives when it is called, next to clock changes and the ends of months and years."""

import probe
from airflow import partition_mappers as m
from airflow.sdk import DAG

dag = DAG("a3_partition_mappers", schedule=None)

KEYS = ("2024-03-10T02:30:00", "2024-11-03T01:30:00", "2025-01-01T00:00:00", "2024-02-29T23:59:59")
PERIODS = ("Hour", "Day", "Week", "Month", "Quarter", "Year")


def outcome(call, *arguments):
    try:
        result = call(*arguments)
    except (TypeError, ValueError):
        return "refused"
    if not isinstance(result, list | frozenset):
        return result
    return f"{len(set(result))} keys from {min(result)} to {max(result)}"


for period in PERIODS:
    mapper = getattr(m, f"StartOf{period}Mapper")(timezone="America/New_York")
    keys = [mapper.to_downstream(key) for key in KEYS]
    probe.parsed(period, [f"{key} at {mapper.to_partition_date(key).isoformat()}" for key in keys])
    for direction in m.Window.Direction:
        window = getattr(m, f"{period}Window")(direction=direction)
        rollup = m.RollupMapper(upstream_mapper=mapper, window=window)
        probe.parsed(f"{period} rollup {direction.value}", [outcome(rollup.to_upstream, key) for key in keys])
        chosen = m.IdentityMapper() if period == "Hour" else None
        fan = m.FanOutMapper(upstream_mapper=mapper, window=window, downstream_mapper=chosen)
        probe.parsed(f"{period} fan-out {direction.value}", [outcome(fan.to_downstream, key) for key in KEYS])

day, same = m.StartOfDayMapper(), m.IdentityMapper()
offsets = m.StartOfDayMapper(timezone="America/New_York", input_format="%Y-%m-%dT%H%z", output_format="%d.%m.%Y")
probe.parsed("offset", offsets.to_downstream("2024-03-13T01+0000"))
probe.parsed("wrong format", outcome(day.to_downstream, "2024-03-13"))
probe.parsed("mid-month", outcome(m.RollupMapper(upstream_mapper=day, window=m.MonthWindow()).to_upstream, "2024-03-05"))
probe.parsed("mismatch", outcome(lambda: m.RollupMapper(upstream_mapper=same, window=m.DayWindow())))
probe.parsed("no default", outcome(lambda: m.FanOutMapper(upstream_mapper=day, window=m.HourWindow())))
probe.parsed("quarter", m.StartOfQuarterMapper(output_format="{quarter}/%Y").to_partition_date("3/2024"))
probe.parsed("one date", m.ProductMapper(same, day, delimiter="/").to_partition_date("lyon/2024-03-13"))
probe.parsed("two dates", m.ProductMapper(day, day).to_partition_date("2024-03-13|2024-03-13"))
probe.parsed("last decides", m.ChainMapper(day, same).to_partition_date("2024-03-13"))
probe.parsed("counts", [[m.MinimumCount(n).is_satisfied(have, 3) for have in range(4)] for n in (2, 5, -1, -5)])
