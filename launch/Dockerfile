# From the repository's root; EXTRAS is cuda12, tpu, or left out for the CPU:
#   docker build --file launch/Dockerfile --build-arg EXTRAS=cuda12 --tag cljax .
#   docker run --gpus all --volume "$PWD/runs:/app/runs" cljax train --config tarc
FROM python:3.12-slim

ARG EXTRAS=""
COPY pyproject.toml README.md LICENSE /opt/cljax/
COPY cljax /opt/cljax/cljax
COPY configs /opt/cljax/configs
RUN pip install --no-cache-dir "/opt/cljax${EXTRAS:+[$EXTRAS]}"

WORKDIR /app
COPY configs configs
ENV PYTHONUNBUFFERED=1
# In this form no shell stands between cljax and the SIGTERM that tells it to save.
ENTRYPOINT ["cljax"]
CMD ["--help"]
