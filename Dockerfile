# Targets: `cpu` (the default) and `gpu`. BASE needs Python 3.11 or later, with venv.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS environment
WORKDIR /source
COPY pyproject.toml constraints.txt scripts/requirements.py ./
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt
RUN python3 -m venv /opt/demur

FROM environment AS wheel
COPY README.md LICENSE ./
COPY app app
COPY training training
COPY model_store model_store
RUN /opt/demur/bin/pip wheel --no-deps --wheel-dir /dist .

# Dependencies come before the wheel, so that a change to the source does not fetch them again.
FROM environment AS cpu-packages
# The CPU-only ONNX Runtime is a tenth of the size of the one that Demur depends on.
RUN python3 requirements.py dicom oidc s3 | sed 's/^onnxruntime-gpu/onnxruntime/' >requirements.txt \
    && /opt/demur/bin/pip install --requirement requirements.txt
COPY --from=wheel /dist /dist
RUN /opt/demur/bin/pip install --no-deps /dist/*.whl

FROM environment AS gpu-packages
RUN python3 requirements.py dicom oidc s3 gpu >requirements.txt \
    && /opt/demur/bin/pip install --requirement requirements.txt
COPY --from=wheel /dist /dist
RUN /opt/demur/bin/pip install --no-deps /dist/*.whl

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp demur \
    && install -d -o demur -g demur /data
USER 10001
ENV PATH=/opt/demur/bin:$PATH DEMUR_HOST=0.0.0.0 DEMUR_DATA_DIR=/data
VOLUME /data
EXPOSE 8000
# Upgrading a large database can take minutes.
HEALTHCHECK --interval=15s --start-period=60m CMD ["python", "-c", \
    "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.getenv('DEMUR_PORT') or 8000), timeout=5); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["demur"]
CMD ["serve"]

FROM runtime AS gpu
COPY --from=gpu-packages /opt/demur /opt/demur
ENV DEMUR_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime AS cpu
COPY --from=cpu-packages /opt/demur /opt/demur
