# One image for the controller, the plugin and the agent. From the top of the checkout:
#
#   docker build -f deploy/Dockerfile -t gpuslice .
#
# With `--target without-toolkit` it leaves out NVIDIA's programs, and serves mock GPUs only.

# Debian 12 or later, or Ubuntu 24.04 or later. NVIDIA's libraries need glibc.
ARG BASE=docker.io/library/debian:13-slim
ARG TOOLKIT=nvcr.io/nvidia/k8s/container-toolkit:v1.20.1

FROM ${BASE} AS python
RUN apt-get update \
 && apt-get install -y --no-install-recommends python3 ca-certificates \
 && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev make python3-venv
RUN python3 -m venv /opt/gpuslice
# The dependencies get a layer of their own, which outlasts changes to the code.
COPY pyproject.toml /source/
RUN python3 -c 'import tomllib; print(*tomllib.load(open("/source/pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > /tmp/requirements \
 && /opt/gpuslice/bin/pip install --no-cache-dir -r /tmp/requirements
COPY . /source
# The sandbox, with its copy of the chart, is for workstations. The mock stays: the chart's mock.gpus needs it.
RUN /opt/gpuslice/bin/pip install --no-cache-dir /source \
 && rm -r /opt/gpuslice/lib/python3*/site-packages/gpuslice/sandbox \
 && /opt/gpuslice/bin/pip uninstall --yes pip
# The C libraries are loaded into users' images, so a newer base must not make them need more than glibc 2.17.
RUN ! grep -rE 'GLIBC_(2\.(1[89]|[2-9][0-9])|[A-Z])' /opt/gpuslice/lib/python3*/site-packages/gpuslice/lib

FROM python AS without-toolkit
COPY --from=build /opt/gpuslice /opt/gpuslice
ENV PATH=/opt/gpuslice/bin:/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin PYTHONUNBUFFERED=1
# The chart runs the node's two containers as root.
USER 65532:65532
RUN gpuslice --version
ENTRYPOINT ["gpuslice"]

FROM ${TOOLKIT} AS toolkit

FROM without-toolkit
# From its RPM tree, whose programs need only an old glibc: the hook runs on the host.
COPY --from=toolkit /artifacts/rpm/usr/bin/nvidia-ctk /artifacts/rpm/usr/bin/nvidia-cdi-hook /usr/local/bin/
COPY --from=toolkit /licenses/LICENSE /usr/share/doc/nvidia-container-toolkit/LICENSE
