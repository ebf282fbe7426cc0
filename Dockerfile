# One image for a Flex Template's launcher and for Dataflow's workers, which then install nothing.
# Workers must have the launcher's Python and Beam. The defaults are those of pipelines/runners/dataflow.py.
ARG PYTHON=3.11
ARG BEAM=2.79.0
FROM apache/beam_python${PYTHON}_sdk:${BEAM} AS beam
FROM gcr.io/dataflow-templates-base/python311-template-launcher-base:latest AS flex

FROM python:${PYTHON}-slim
ARG BEAM
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY --from=flex /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher

WORKDIR /opt/turnmill
COPY constraints.txt pyproject.toml setup.py README.md ./
COPY turnmill turnmill
COPY transforms transforms
COPY pipelines pipelines
RUN pip install --no-cache-dir --constraint constraints.txt '.[gcp,aws,tokens]' \
    && pip install --no-cache-dir "apache-beam[gcp]==${BEAM}"

WORKDIR /template
COPY flex/launcher.py .
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/template/launcher.py
ENV RUN_PYTHON_SDK_IN_DEFAULT_ENVIRONMENT=1

# Workers start here. Dataflow names the launcher's entry point itself.
ENTRYPOINT ["/opt/apache/beam/boot"]
