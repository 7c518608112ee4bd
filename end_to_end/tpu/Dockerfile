# The base image for launch_xpk.sh. xpk adds the current code at each launch, so build this again only when
# the dependencies change. From the top of the checkout:
#
#   docker build --platform linux/amd64 -f end_to_end/tpu/Dockerfile -t IMAGE . && docker push IMAGE

FROM python:3.12-slim

WORKDIR /app
COPY pyproject.toml requirements.txt setup.py ./
COPY MaxText MaxText
COPY configs configs
RUN pip install --no-cache-dir --editable '.[tpu,hf,parquet,sentencepiece]'
