"""The functions that the generated DAGs call."""


def regions():
    return [{"region": "서울"}, {"region": "east"}]


def total(region):
    return len(region)


def choose():
    return "publish"


def numbers():
    return [1, 2, 3]


def double(number):
    return number * 2


def add(values):
    return sum(values)
