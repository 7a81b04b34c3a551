"""Other workloads, derived from a trace's pods by seeded rules."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from admission.simulate.trace import MILLI, TraceNode, TracePod, make_node, make_pod
from vcuda.common.sizes import GIB, MIB
from vcuda.model.requests import CardSelector

Pods = Sequence[TracePod]

DAY = 24 * 3600
CARD_GIB = {"P100": 16, "T4": 16, "V100M16": 16, "V100M32": 32, "A10": 24, "G2": 24, "G3": 80}


def is_fraction(pod: TracePod) -> bool:
    return 0 < pod.gpu_milli < MILLI


def is_multi_card(pod: TracePod) -> bool:
    return pod.gpu_milli > MILLI


def reweighted(pods: Pods, chosen: Callable[[TracePod], bool], share: float) -> list[TracePod]:
    """Copies of the chosen pods are added until they ask for `share` of all the GPU."""
    chance = random.Random(1)
    pool, result = list(filter(chosen, pods)), list(pods)
    theirs = sum(pod.gpu_milli for pod in pool)
    others = sum(pod.gpu_milli for pod in pods) - theirs
    while theirs < share * (theirs + others):
        result.append(chance.choice(pool))
        theirs += result[-1].gpu_milli
    return result


def resized(pods: Pods, sizes: Sequence[int]) -> list[TracePod]:
    """Each pod of up to one card gets one of `sizes` (percent), with CPU and RAM in proportion."""
    chance = random.Random(2)

    def resize(pod: TracePod) -> TracePod:
        milli = 10 * chance.choice(sizes)
        cpu, ram = (amount * milli // MILLI for amount in (pod.request.cpu, pod.request.ram))
        return make_pod(pod.name, round(cpu, -3), ram, milli)

    return [resize(pod) if 0 < pod.gpu_milli <= MILLI else pod for pod in pods]


def tied_to_models(nodes: Sequence[TraceNode], pods: Pods, share: float) -> list[TracePod]:
    """`share` of the GPU pods accept one or two models, with rare models in extra demand."""
    chance = random.Random(3)
    supply = Counter(card.model for node in nodes for card in node.cards)
    weights = [math.sqrt(count) for count in supply.values()]

    def tie(pod: TracePod) -> TracePod:
        models = chance.choices(list(supply), weights, k=chance.choice((1, 1, 2)))
        selector = CardSelector(tuple(sorted(set(models))))
        return replace(pod, request=pod.request._replace(selector=selector))

    return [tie(pod) if pod.gpu_milli and chance.random() < share else pod for pod in pods]


def mixes(nodes: Sequence[TraceNode], pods: Pods) -> dict[str, list[TracePod]]:
    without_gpu = [pod for pod in pods if not pod.gpu_milli]
    return {
        "fractions ask for 60% of the GPU": reweighted(pods, is_fraction, 0.6),
        "fractions only": [pod for pod in pods if pod.gpu_milli < MILLI],
        "round sizes": resized(pods, (10, 20, 25, 30, 50, 50, 75, 100)),
        "any size from 5 to 100": resized(pods, range(5, 101)),
        "multi-card pods ask for 25%": reweighted(pods, is_multi_card, 0.25),
        "multi-card pods ask for 50%": reweighted(pods, is_multi_card, 0.5),
        "10% tied to models": tied_to_models(nodes, pods, 0.1),
        "33% tied to models": tied_to_models(nodes, pods, 0.33),
        "twice the pods without a GPU": [*pods, *without_gpu],
    }


def a_day(
    nodes: Sequence[TraceNode], pods: Pods, seed: int, load: float = 1.05
) -> tuple[list[TraceNode], list[TracePod]]:
    """A quarter of the nodes, with real memory sizes, and 24 hours of pods that come and go.

    Arrivals swing by 30% around a mean that asks for `load` of the GPU. Lifetimes are log-normal
    with a mean of two hours. A slice asks for 0.5 to 1.5 times its share of 16 GiB.
    """
    chance = random.Random(seed)
    sized = [
        make_node(
            node.name,
            node.cpu,
            node.ram,
            len(node.cards),
            model := node.cards[0].model,
            CARD_GIB.get(model, 16) * GIB,
        )
        for node in chance.sample([node for node in nodes if node.cards], len(nodes) // 4)
    ]
    lifetime = 2 * 3600
    cards = sum(len(node.cards) for node in sized)
    rate = load * cards * MILLI * len(pods) / sum(pod.gpu_milli for pod in pods) / lifetime
    arrivals: list[TracePod] = []
    now = 0.0
    while (
        now := now + chance.expovariate(rate * (1 - 0.3 * math.cos(math.tau * now / DAY)))
    ) < DAY:
        pod = chance.choice(pods)
        memory = 16 * GIB * pod.gpu_milli / MILLI * chance.choice((0.5, 0.75, 1, 1.25, 1.5))
        arrivals.append(
            make_pod(
                f"pod-{len(arrivals)}",
                pod.request.cpu,
                pod.request.ram,
                pod.gpu_milli,
                gpu_memory=math.ceil(memory / (256 * MIB)) * 256 * MIB if is_fraction(pod) else 0,
                times=(int(now), int(now + chance.lognormvariate(math.log(lifetime) - 0.5, 1))),
            )
        )
    return sized, arrivals
