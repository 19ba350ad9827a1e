"""One chaos run, on a sandbox with real nodes that is already up."""

import asyncio
import base64
import gzip
import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from e2e.chaos import faults, jobs
from e2e.chaos.api import CLAIMS, DEPLOYMENTS, LEASES, SLICES, USAGE_RECORDS, Api, path
from e2e.chaos.census import CONTROLLER, NODE, OURS, Census
from e2e.chaos.checker.hours import TOLERANCE
from e2e.chaos.checker.shares import Gpu
from e2e.chaos.checker.watch import Event, Watch
from e2e.chaos.checker.whole import Checker
from e2e.chaos.connection import connect
from e2e.chaos.evidence import Evidence
from e2e.chaos.faults import Fault, Saboteur
from e2e.chaos.probe import Probe
from e2e.chaos.trial import Trial
from e2e.chaos.users import until
from gpuslice.api.errors import GpusliceError
from gpuslice.gpu import mock_files
from gpuslice.sandbox import chart
from gpuslice.sandbox.state import State


@dataclass(frozen=True)
class Script:
    seed: int
    pods: int
    faults: int
    spare_from: int
    """After so many faults, our own programs are no longer killed."""
    contests: int = 1
    """How often, before any fault, the owners take a full cluster back."""
    users: int = 36
    """How many jobs there are at a time: more than fit."""
    patience: float = 300
    """A pod that waits longer, to start or to go, is stuck."""
    tolerance: float = TOLERANCE
    """By what part `gpuslice usage` may differ from the checker's account."""


@dataclass(frozen=True)
class Outcome:
    checker: Checker
    watch: Watch
    faults: list[Fault]
    witnesses: list[str]
    stranded: int
    """How many pods kubelet could not end."""
    explanation: str
    """Empty unless there is a violation."""


def run(sandbox: State, script: Script, folder: Path, *, verbose: bool = True) -> Outcome:
    """Leaves the cluster as it was, and logs and every event in `folder`."""

    async def main() -> Outcome:
        async with connect(sandbox.cluster.kubeconfig, sandbox.private / "pki") as api:
            await _check_settings(api)
            slices = (await api.insist("GET", path(SLICES)))["items"]
            return await _Run(api, Census(sandbox.directory), slices, script, evidence).play(sandbox)

    with Evidence(folder, sandbox.private, verbose) as evidence:
        return asyncio.run(main())


@asynccontextmanager
async def _timing_claims(sandbox: State, hear: Callable[[Event], None]) -> AsyncIterator[None]:
    """Watches claims in a thread of its own, since making a fault can block this one for seconds."""
    stop = threading.Event()

    async def follow() -> None:
        async with connect(sandbox.cluster.kubeconfig, sandbox.private / "pki") as api:
            await (watch := Watch(api, [CLAIMS], hear, lambda _: None)).start()
            async with asyncio.TaskGroup() as tasks:
                following = tasks.create_task(watch.run())
                await until(stop.is_set)
                following.cancel()

    thread = asyncio.create_task(asyncio.to_thread(lambda: asyncio.run(follow())))
    try:
        yield
    finally:
        stop.set()
        await thread


async def _reported_usage(api: Api, kubeconfig: Path, patience: float) -> list[dict]:
    """A row for each namespace, once the controller has counted up to now. The namespaces have gone."""
    now = time.time()
    while time.time() < now + patience:
        stored = (await api.insist("GET", path(USAGE_RECORDS, name="current")))["data"]["checkpoint"]
        if json.loads(gzip.decompress(base64.b64decode(stored)))["through"] > now * 1000:
            break
        await asyncio.sleep(1)
    command = [sys.executable, "-m", "gpuslice", "usage", "-A", "--by=namespace", "--json"]
    printed = await asyncio.to_thread(subprocess.check_output, [*command, f"--kubeconfig={kubeconfig}"])
    return json.loads(printed)


async def _check_settings(api: Api) -> None:
    controller = await api.insist("GET", path(DEPLOYMENTS, chart.NAMESPACE, chart.CONTROLLER))
    command = controller["spec"]["template"]["spec"]["containers"][0]["command"]
    for name, seconds in jobs.RECLAIM.items():
        if f"--{name.lower()}={seconds}s".replace("-", "") not in (word.replace("-", "") for word in command):
            raise GpusliceError(
                f"the sandbox has another {name}: start it with --set {','.join(jobs.SETTINGS)}"
            )


class _Run:
    def __init__(
        self, api: Api, census: Census, slices: list[dict], script: Script, evidence: Evidence
    ) -> None:
        self._api, self._census, self._script, self._evidence = api, census, script, evidence
        trial = self._trial = Trial(api, slices, script.patience, evidence)
        self._checker, self._users, self._watch = trial.checker, trial.users, trial.watch
        self._saboteur = Saboteur(census, api, evidence.say)
        self._roots = {node.node: node.folder / "root" for node in census.find(NODE)}
        self._nodes = sorted(self._roots)
        self._probes = [Probe(node, root, _by_uuid(slices)) for node, root in self._roots.items()]
        self._witnesses = [jobs.witness(node, size) for node in self._nodes for size in ("small", "")]
        self._sleepers = [jobs.sleeper(node) for node in self._nodes]
        self._samples: list[tuple[Counter[str], set[str]]] = []

    async def play(self, sandbox: State) -> Outcome:
        _install_tenant(self._evidence.folder / "tenant", list(self._roots.values()))
        async with _timing_claims(sandbox, self._checker.count_hours), self._trial.running() as tasks:
            observers = [tasks.create_task(each) for each in (self._sample(), self._audit(), self._weigh())]
            for number in range(self._script.contests):
                await self._trial.contest(self._script.seed, number)
                self._progress()
            lasting = (*self._witnesses, *self._sleepers)
            await asyncio.gather(*map(self._users.submit, lasting))
            await asyncio.gather(*(self._users.wait_for(each, "Running") for each in lasting))
            await self._storm()
            await self._calm()
            for task in observers:
                task.cancel()
        reported = await _reported_usage(self._api, sandbox.cluster.kubeconfig, self._script.patience)
        for hours, key in (
            (self._checker.hours, "heldGpuHours"),
            (self._checker.saved_hours, "savedGpuHours"),
        ):
            seconds = {row["name"]: row[key] * 3600 for row in reported}
            hours.compare(seconds, time.monotonic(), self._script.tolerance)
        return Outcome(
            self._checker,
            self._watch,
            self._saboteur.done,
            [each.pod_names[0] for each in self._witnesses if each.size],
            self._users.stranded,
            self._trial.explanation(),
        )

    async def _storm(self) -> None:
        """Pods and faults keep step, so that each meets the other however fast the machine is."""
        script, before = self._script, self._users.submitted
        work = jobs.draw(script.seed, script.pods, self._nodes)
        bursts = faults.draw(script.seed, script.faults, self._nodes, script.spare_from)
        dice = random.Random(f"witnesses {script.seed}")
        self._users.allowed = 0
        async with asyncio.TaskGroup() as tasks:
            churn = tasks.create_task(self._users.churn(work, script.users))
            holding = None
            for number, burst in enumerate(bursts):
                due, self._users.allowed = (
                    before + script.pods * n / len(bursts) for n in (number + 0.4, number + 1)
                )
                await until(lambda due=due: self._users.submitted >= due or churn.done())
                for witness in (each for each in self._witnesses if each.size):
                    tasks.create_task(self._users.resize(witness, jobs.resize(dice, 10)))
                if holding is None or holding.done():
                    holding = tasks.create_task(self._users.hold(dice.choice(self._sleepers)))
                self._checker.troubles.begin(number, time.monotonic())
                await self._saboteur.strike(burst)
                self._checker.troubles.end(number, time.monotonic())
                self._progress()
            self._users.allowed = float("inf")
            await (holding or asyncio.sleep(0))
            await asyncio.gather(*map(self._see_off, self._sleepers))

    async def _see_off(self, sleeper: jobs.Job) -> None:
        """After the last fault it must run again, which it does only if it has found its data.

        In a short run, the faults may have kept every slice from being suspended for idleness until now.
        """
        await until(lambda: "Idle" in self._users.causes_seen, self._script.patience)
        since, name, nodes = time.monotonic(), sleeper.pod_names[0], self._checker.nodes
        await until(lambda: nodes.has_run(name, since), self._script.patience + 1)
        await self._users.delete(sleeper)

    async def _calm(self) -> None:
        """With only the witnesses left, and then with no pod at all, the nodes must agree with the API."""
        since, nodes = time.monotonic(), self._checker.nodes
        await self._come_to_rest()
        for name in (each.pod_names[0] for each in self._witnesses if each.size):
            await until(lambda name=name: nodes.has_run(name, since), self._script.patience)
            nodes.check_alive(name, since, time.monotonic())
        await asyncio.gather(*map(self._users.delete, self._witnesses))
        await self._users.clear_up()
        await self._come_to_rest()
        await self._wait_for_gpus()
        await self._trial.finish()
        self._progress()

    async def _come_to_rest(self) -> None:
        checker = self._checker

        def at_rest() -> bool:
            self._watch.flush(older_than=time.monotonic() - 1)
            records = [probe.records() for probe in self._probes]
            return not checker.claims.unsettled() and not any(map(checker.nodes.differences, records))

        if not await until(at_rest, self._script.patience, pause=0.5):
            checker.claims.check_at_rest(time.monotonic())
            for probe in self._probes:
                checker.nodes.check_at_rest(probe.records(), time.monotonic())
        await until(lambda: self._watch.flush(older_than=time.monotonic() - 1))

    async def _wait_for_gpus(self) -> None:
        deadline = time.monotonic() + self._script.patience
        while True:
            slices = (await self._api.insist("GET", path(SLICES)))["items"]
            if not self._checker.nodes.out_of_service(slices) or time.monotonic() > deadline:
                return self._checker.nodes.check_in_service(slices, time.monotonic())
            await asyncio.sleep(1)

    async def _sample(self) -> NoReturn:
        nodes = self._checker.nodes
        while True:
            for _ in range(4):
                for probe in self._probes:
                    nodes.see_records(probe.records(), time.monotonic())
                await asyncio.sleep(0.25)
            for use in (use for probe in self._probes for use in probe.uses()):
                nodes.see_use(use)
            held = sum((probe.held for probe in self._probes), Counter())
            said = (each for probe in self._probes for each in probe.records().suspended)
            self._samples = [(held, {uid for keeper, uid in said if keeper == "checkpoint"})]
            self._evidence.hold_logs()

    async def _audit(self) -> NoReturn:
        """Has the checker compare a sample of the GPUs' memory with the claims before and after it."""
        before: list[dict] = []
        while True:
            self._samples = []
            await until(lambda: self._samples)
            (held, recorded), at = self._samples[0], time.monotonic()
            after = (await self._api.insist("GET", path(CLAIMS)))["items"]
            self._checker.suspensions.check_freed(before, held, recorded, after, at)
            before = after

    async def _weigh(self) -> NoReturn:
        while True:
            lease = await self._api.insist("GET", path(LEASES, chart.NAMESPACE, chart.CONTROLLER))
            holder, term = (lease["spec"].get(name, "") for name in ("holderIdentity", "acquireTime"))
            for each in (each for each in self._census.take() if each.program in OURS):
                with suppress(OSError):
                    stands_by = each.program == CONTROLLER and each.host_name() not in holder
                    if not stands_by and (resident := each.resident()):
                        life = each, term if each.program == CONTROLLER else ""
                        self._checker.memory.see(each.program, life, self._users.submitted, resident)
            await asyncio.sleep(1)

    def _progress(self) -> None:
        kinds = Counter(each.kind.value for each in self._checker.findings.violations)
        suspensions = self._checker.suspensions
        self._trial.report(
            f"{self._users.submitted} pods made, {len(self._saboteur.done)} of {self._script.faults} faults, "
            f"{suspensions.count} suspensions, {suspensions.wakes} wakes, "
            f"{self._watch.seen} events, violations: {dict(kinds) or 'none'}"
        )


def _by_uuid(slices: list[dict]) -> dict[str, Gpu]:
    return {
        device["attributes"]["uuid"]["string"]: Gpu(each["spec"]["pool"]["name"], device["name"])
        for each in slices
        for device in each["spec"]["devices"]
    }


def _install_tenant(program: Path, roots: Sequence[Path]) -> None:
    source, driver = Path(__file__).with_name("tenant.c"), mock_files.library("libcuda.so.1")
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", f"-L{driver.parent}", f"-l:{driver.name}"]
    subprocess.run(["cc", source, "-o", program, *flags], check=True)
    for copy in (root / jobs.TENANT.lstrip("/") for root in roots):
        copy.parent.mkdir(exist_ok=True)
        copy.unlink(missing_ok=True)
        copy.write_bytes(program.read_bytes())
        copy.chmod(0o755)
    program.unlink()
