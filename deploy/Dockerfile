# One image for servers, Celery workers and task pods. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t windward .
ARG PYTHON=3.12

FROM python:${PYTHON}-slim AS build
ARG EXTRAS=celery,kubernetes,mysql,postgres
WORKDIR /source
COPY pyproject.toml constraints.txt hatch_build.py README.md ./
COPY src src
RUN python -m venv /opt/windward/venv \
    && /opt/windward/venv/bin/pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM python:${PYTHON}-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10000 windward \
    && useradd --uid 10000 --gid 0 --groups windward --no-create-home --home-dir /var/lib/windward windward \
    && install -d -o 10000 -g 0 -m 0770 /var/lib/windward \
    && mkdir -p /opt/windward/dags
COPY --from=build /opt/windward/venv /opt/windward/venv
# Any UID in group 0 can run the image. A UID that is not in /etc/passwd gets its home and its name from HOME and USER.
ENV PATH=/opt/windward/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HOME=/var/lib/windward \
    USER=windward \
    WINDWARD_HOME=/var/lib/windward/home
# The user is numeric so that Kubernetes can verify that it is not root.
USER 10000
WORKDIR /var/lib/windward
EXPOSE 8080
# tini reaps the processes that tasks leave behind. A task's pod passes its whole command as arguments, so the
# entrypoint must be able to run any command.
ENTRYPOINT ["tini", "--"]
CMD ["windward", "server", "/opt/windward/dags"]
