# docker build --target cpu --tag lorikeet:0.1.0-cpu .
# docker build --target cuda --tag lorikeet:0.1.0-cuda .

# Debian or Ubuntu, whose python3 is 3.11 or later and has its headers and venv. The CUDA image needs no base
# of its own, because torch's packages bring CUDA's libraries.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS builder
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/lorikeet
COPY constraints.txt /

FROM builder AS wheel
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends g++
RUN /opt/lorikeet/bin/pip install --constraint /constraints.txt scikit-build-core nanobind cmake ninja
COPY . /source
RUN /opt/lorikeet/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /wheel /source

# torch comes first, so that a change of the source doesn't download it again.
FROM builder AS cpu-packages
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN /opt/lorikeet/bin/pip install --constraint /constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
COPY --from=wheel /wheel /wheel
RUN /opt/lorikeet/bin/pip install --constraint /constraints.txt /wheel/*.whl

FROM builder AS cuda-packages
ARG TORCH_INDEX
RUN /opt/lorikeet/bin/pip install --constraint /constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} torch
COPY --from=wheel /wheel /wheel
RUN /opt/lorikeet/bin/pip install --constraint /constraints.txt /wheel/*.whl

FROM ${BASE} AS runtime
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /tmp lorikeet \
    && install -d -o lorikeet -g lorikeet /data
COPY deploy/entrypoint.sh /usr/local/bin/lorikeet-entrypoint
# With HOME and USER, the image also runs as a user whom /etc/passwd doesn't know.
ENV PATH=/opt/lorikeet/bin:$PATH HOME=/tmp USER=lorikeet HF_HOME=/data PORT=80
EXPOSE 80
# A container's first process gets no signal that it doesn't handle, so without tini a download couldn't be stopped.
ENTRYPOINT ["tini", "--", "lorikeet-entrypoint"]

FROM runtime AS cpu
COPY --from=cpu-packages /opt/lorikeet /opt/lorikeet
USER 10001:10001

FROM runtime AS cuda
# Triton compiles its link to the driver when the server starts.
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cuda-packages /opt/lorikeet /opt/lorikeet
# Some clusters mount the driver under /usr/local/nvidia, and tell nobody.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PATH=$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001
