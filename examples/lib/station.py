"""A fake weather service, so that the example needs no network. Its readings are made up."""

import math
import random


def readings(day: str) -> list[dict]:
    """Return hourly readings, with the gaps and the glitches of a real sensor."""
    noise = random.Random(day)
    rows = []
    for hour in range(24):
        celsius = round(8 - 6 * math.cos((hour - 3) / 24 * math.tau) + noise.gauss(0, 1), 1)
        rows.append({"hour": hour, "celsius": noise.choices([celsius, None, -999], weights=[20, 1, 1])[0]})
    return rows
