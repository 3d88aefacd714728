# Targets: `cpu` (the default) and `gpu`. BASE needs Python 3.11 or later, with venv.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS wheel
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY app app
COPY training training
COPY model_store model_store
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt
RUN python3 -m venv /opt/demur && /opt/demur/bin/pip wheel --no-deps --wheel-dir /dist .

FROM wheel AS cpu-packages
# The CPU-only ONNX Runtime is a tenth of the size of the one that Demur depends on.
RUN /opt/demur/bin/pip install "$(echo /dist/*.whl)[dicom]" \
    && version=$(/opt/demur/bin/pip freeze | sed -n 's/^onnxruntime[-gpu]*==//p') \
    && /opt/demur/bin/pip uninstall --yes onnxruntime-gpu \
    && /opt/demur/bin/pip install "onnxruntime==$version"

FROM wheel AS gpu-packages
RUN /opt/demur/bin/pip install "$(echo /dist/*.whl)[dicom,gpu]"

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --no-create-home demur && install -d -o demur /data
USER 10001
ENV PATH=/opt/demur/bin:$PATH DEMUR_HOST=0.0.0.0 DEMUR_DATA_DIR=/data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --start-period=60s CMD ["python", "-c", \
    "import os, urllib.request as r; r.urlopen(f\"http://127.0.0.1:{os.getenv('DEMUR_PORT', 8000)}/readyz\", timeout=5)"]
ENTRYPOINT ["demur"]
CMD ["serve"]

FROM runtime AS gpu
COPY --from=gpu-packages /opt/demur /opt/demur
ENV DEMUR_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime AS cpu
COPY --from=cpu-packages /opt/demur /opt/demur
