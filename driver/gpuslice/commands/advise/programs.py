"""Recognises the programs that take a fixed part of whatever memory they are given. No I/O."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from gpuslice.commands.diagnosis.pod_templates import Container, Pod


class Program(NamedTuple):
    name: str
    setting: str
    """What governs how much it takes."""
    signs: str
    """A pattern for words of its image, command, variables' names or owner's kind."""
    unless: tuple[str, ...] = ()
    """The variables with which it takes only what it needs."""


# A server comes before the framework that it may be built on.
_PROGRAMS = (
    Program("SGLang", "--mem-fraction-static", "sglang|mem-fraction-static"),
    Program("vLLM", "--gpu-memory-utilization", "vllm|gpu[-_]memory[-_]utilization"),
    Program(
        "TGI",
        "--cuda-memory-fraction",
        "text-generation-(?:inference|launcher)|cuda[-_]memory[-_]fraction",
    ),
    Program("TensorRT-LLM", "free_gpu_memory_fraction", "trtllm|tensorrt[-_]llm"),
    Program(
        "JAX",
        "XLA_PYTHON_CLIENT_MEM_FRACTION",
        "jax|jaxjob|maxtext|alphafold|xla_python_client",
        ("xla_python_client_preallocate=false", "xla_python_client_allocator=platform"),
    ),
    Program(
        "TensorFlow",
        "TF_FORCE_GPU_ALLOW_GROWTH",
        "tensorflow|tfjob|tf_config",
        ("tf_force_gpu_allow_growth=true",),
    ),
)
_SIGNS = {each: re.compile(rf"(?<![a-z])(?:{each.signs})(?![a-z])") for each in _PROGRAMS}


def filling_program(pods: Iterable[Pod]) -> Program | None:
    """Returns such a program, if a container with a GPU in any of these pods seems to run one."""
    seen = set[str]()
    for pod in pods:
        kind = pod.metadata.owner.kind if pod.metadata.owner else ""
        with_gpu = [each for each in pod.spec.containers if each.resources.claims]
        for container in with_gpu or pod.spec.containers:
            if (words := f"{kind} {_words_of(container)}".lower()) not in seen:
                seen.add(words)
                variables = {f"{each.name}={each.value}".lower() for each in container.env}
                for program, signs in _SIGNS.items():
                    if signs.search(words) and variables.isdisjoint(program.unless):
                        return program
    return None


def _words_of(container: Container) -> str:
    # A variable such as VLLM_URL is as likely to be a client's.
    names = (e.name for e in container.env if not re.search("_(URL|HOST|ENDPOINT|API_KEY|API_BASE)$", e.name))
    return re.sub(r"\w+://\S*", "", " ".join((container.image, *container.command, *container.args, *names)))
