"""Mixes of tenants, shares and loads, drawn from a seed."""

import itertools
import random

from tests.slicing import programs
from tests.slicing.promises import MODELS, tenant
from vcuda.replay import shapes
from vcuda.replay.programs import MS, US, from_launches


def _draw_program(chance, model, records):
    def length(low, high):
        return round(low * (high / low) ** chance.random())

    def recorded():
        name, scale = chance.choice(list(records or programs.OUTLINES)), chance.choice([1, 0.5])
        seed = chance.randrange(1000)
        launches = records[name] if records else programs.record_like(programs.OUTLINES[name], seed)
        return f"{name} at {scale} of its host time", from_launches(launches, model, scale)

    def made(maker, *arguments):
        return f"{maker.__name__}{arguments}", maker(*arguments)

    def server():
        request = length(200 * US, 10 * MS)
        return f"server({request})", shapes.server([shapes.kernel(request)], 10 * request, 200)

    return chance.choice(
        [
            *[recorded] * 4,
            lambda: made(shapes.flood, length(20 * US, 100 * MS)),
            lambda: made(shapes.serving, length(6 * MS, 30 * MS), length(MS, 5 * MS)),
            lambda: made(shapes.training, chance.choice([20 * MS, 40 * MS])),
            lambda: made(programs.launch_and_wait, length(100 * US, 20 * MS)),
            lambda: made(programs.on_and_off, length(MS, 30 * MS), length(MS, 30 * MS), 10),
            server,
        ]
    )()


def draw(seed, records=None):
    """A description, a model and its tenants. Half of the mixes book the whole card."""
    chance = random.Random(seed)
    name = chance.choice(list(MODELS))
    count, booked = chance.choice([1, 2, 2, 3, 3, 4, 5]), chance.choice([20, chance.randint(8, 19)])
    booked -= count == 1  # a share of 100 is not sliced
    cuts = [0, *sorted(chance.sample(range(1, booked), count - 1)), booked]
    words, tenants = [name], []
    for low, high in itertools.pairwise(cuts):
        core = 5 * (high - low)
        limit = chance.choice([None] * 4 + [100, min(core + 20, 100)])
        description, program = _draw_program(chance, MODELS[name], records)
        words.append(f"{core}{f' to {limit}' if limit else ''}: {description}")
        tenants.append(tenant(core, program, limit))
    return "; ".join(words), MODELS[name], tenants
