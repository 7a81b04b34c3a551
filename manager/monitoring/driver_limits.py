"""Has the driver cap each container's cgroup too, where it can. That binds any process."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from manager.core.grants import Tenancy
from manager.monitoring import processes
from manager.monitoring.sampling import UsageSample

log = logging.getLogger(__name__)


class CgroupLimits:
    def __init__(self, limit_memory: Callable[[str, Path, int], bool]) -> None:
        self._limit_memory = limit_memory
        self._tried: set[tuple[str, str]] = set()

    def apply(self, sample: UsageSample, tenancies: Mapping[str, Tenancy]) -> None:
        earlier, self._tried = self._tried, set()
        mount = processes.cgroup2_mount()
        for token, tenancy in tenancies.items():
            for card in tenancy.quota.cards:
                use = sample.uses.get((token, card.uuid))
                if not (mount and use and card.memory):
                    continue
                for cgroup in use.cgroups:
                    self._tried.add((cgroup, card.uuid))
                    if (cgroup, card.uuid) not in earlier:
                        # On the container's own cgroup: a limit on the pod's does not reach it.
                        directory = processes.cgroup_directory(cgroup, mount)
                        if directory and self._limit_memory(card.uuid, directory, card.memory):
                            log.debug("the driver caps %s too", tenancy.name)
